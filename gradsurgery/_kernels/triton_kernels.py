# mypy: ignore-errors
"""GPU kernels over an address table, so that one launch covers every column.

A table row holds K gradients' addresses, the output's address, the size and the first chunk.
Triton reads annotations as compile-time types, so only its constants carry them.
"""

import triton
import triton.language as tl


@triton.jit
def _locate(table, columns, chunk, K: tl.constexpr, SLOTS: tl.constexpr, CHUNK: tl.constexpr):
    """The column that a chunk belongs to, its offset there, and the values left from it on."""
    slots = tl.arange(0, SLOTS)
    firsts = tl.load(table + slots * (K + 3) + K + 2, mask=slots < columns, other=2**62)
    column = tl.sum((firsts <= chunk).to(tl.int32)) - 1
    entry = table + column * (K + 3)
    offset = (chunk - tl.load(entry + K + 2)) * CHUNK
    return column, offset, tl.load(entry + K + 1) - offset


@triton.jit
def _address(entry, offset, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    pointer = tl.load(entry).to(tl.pointer_type(DTYPE)) + offset
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _widen(values):
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values.to(tl.float64)


@triton.jit
def _narrow(values, DTYPE: tl.constexpr):
    if tl.float64 != DTYPE:
        values = values.to(tl.float32)
    return values.to(DTYPE)


@triton.jit
def _load(pointers, mask, FULL: tl.constexpr):
    """Only loads without a mask can be vectorised."""
    return _widen(tl.load(pointers) if FULL else tl.load(pointers, mask=mask, other=0))


@triton.jit
def _tile_products(
    down, across, left, SIDE: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
    SAME: tl.constexpr, FULL: tl.constexpr,
):  # fmt: skip
    if SIDE >= 16:  # Large enough for the matrix units.
        tile = tl.zeros((SIDE, SIDE), tl.float64)
        for done in range(0, CHUNK, BLOCK):
            index = (done + tl.arange(0, BLOCK))[None, :]
            rows = _load(down[:, None] + index, index < left, FULL)
            columns = rows if SAME else _load(across[:, None] + index, index < left, FULL)
            tile = tl.dot(rows, tl.trans(columns), tile, out_dtype=tl.float64)
    else:
        sums = tl.zeros((SIDE, SIDE, BLOCK), tl.float64)
        for done in range(0, CHUNK, BLOCK):
            index = (done + tl.arange(0, BLOCK))[None, None, :]
            first = _load(down[:, None, None] + index, index < left, FULL)
            if SAME:
                second = tl.permute(first, (1, 0, 2))
            else:
                second = _load(across[None, :, None] + index, index < left, FULL)
            sums += first * second
        tile = tl.sum(sums, 2)
    return tile


@triton.jit(do_not_specialize=["columns"])
def chunk_grams(
    table, columns, partial, K: tl.constexpr, SLOTS: tl.constexpr, DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr, CHUNK: tl.constexpr, SIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One SIDE x SIDE tile of one chunk's Gram matrix. A chunk's tiles run together, in cache."""
    TILES: tl.constexpr = (K + SIDE - 1) // SIDE
    chunk, tile = tl.program_id(0) // (TILES * TILES), tl.program_id(0) % (TILES * TILES)
    if tile // TILES <= tile % TILES:
        column, offset, left = _locate(table, columns, chunk, K, SLOTS, CHUNK)
        i = tile // TILES * SIDE + tl.arange(0, SIDE)
        j = tile % TILES * SIDE + tl.arange(0, SIDE)
        down = _address(table + column * (K + 3) + tl.minimum(i, K - 1), offset, DTYPE, ALIGNED)
        across = _address(table + column * (K + 3) + tl.minimum(j, K - 1), offset, DTYPE, ALIGNED)
        if left >= CHUNK:
            sums = _tile_products(down, across, left, SIDE, BLOCK, CHUNK, TILES == 1, True)
        else:
            sums = _tile_products(down, across, left, SIDE, BLOCK, CHUNK, TILES == 1, False)
        target = partial + chunk.to(tl.int64) * K * K + i[:, None] * K + j[None, :]
        tl.store(target, sums, mask=(i[:, None] < K) & (j[None, :] < K))


@triton.jit
def column_grams(table, partial, gram, K: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    """Adds up one entry over a column's chunks. Atomics would do it in no fixed order."""
    column, i, j = tl.program_id(0) // (K * K), tl.program_id(0) // K % K, tl.program_id(0) % K
    entry = table + column * (K + 3)
    count = (tl.load(entry + K + 1) + CHUNK - 1) // CHUNK
    source = partial + tl.load(entry + K + 2) * K * K + tl.minimum(i, j) * K + tl.maximum(i, j)
    sums = tl.zeros((BLOCK,), tl.float64)
    while count > 0:
        index = tl.arange(0, BLOCK)
        sums += tl.load(source + index * K * K, mask=index < count, other=0)
        source += BLOCK * K * K
        count -= BLOCK
    tl.store(gram + tl.program_id(0), tl.sum(sums))


@triton.jit
def _blend(
    entry, offset, index, mask, weights, stride, shared, K: tl.constexpr, DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr, FULL: tl.constexpr,
):  # fmt: skip
    total = tl.zeros(index.shape, tl.float64)
    for group in tl.static_range(K):
        values = _load(_address(entry + group, offset, DTYPE, ALIGNED) + index, mask, FULL)
        weight = tl.load(weights + group * stride)
        if shared is not None:
            weight = tl.where(tl.load(shared + tl.program_id(1)), weight, 1.0)
        total += weight * values
    output = _address(entry + K, offset, DTYPE, ALIGNED) + index
    if FULL:
        tl.store(output, _narrow(total, DTYPE))
    else:
        tl.store(output, _narrow(total, DTYPE), mask=mask)


@triton.jit(do_not_specialize=["columns", "column_stride", "group_stride"])
def weighted_sum(
    table, columns, weights, column_stride, group_stride, K: tl.constexpr, SLOTS: tl.constexpr,
    DTYPE: tl.constexpr, ALIGNED: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Backwards, to begin with what the Gram pass has just left in the cache.
    block = tl.num_programs(0) - 1 - tl.program_id(0)
    column, offset, left = _locate(table, columns, block // (CHUNK // BLOCK), K, SLOTS, CHUNK)
    index = block % (CHUNK // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    entry, own = table + column * (K + 3), weights + column * column_stride
    if left >= CHUNK:
        _blend(entry, offset, index, index < left, own, group_stride, None, K, DTYPE, ALIGNED, True)
    else:
        _blend(
            entry, offset, index, index < left, own, group_stride, None, K, DTYPE, ALIGNED, False
        )


@triton.jit(do_not_specialize=["columns", "row_count", "start", "rows"])
def row_grams(
    table, columns, row_count, start, rows, gram, shared, K: tl.constexpr, DTYPE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The three products of one pair of groups, for ROWS rows of all columns."""
    i, j = tl.program_id(1) // K, tl.program_id(1) % K
    if i < j:
        row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        aa = tl.zeros((ROWS, WIDTH), tl.float64)
        ab = tl.zeros((ROWS, WIDTH), tl.float64)
        bb = tl.zeros((ROWS, WIDTH), tl.float64)
        column = 0
        while column < columns:
            entry = table + column * (K + 3)
            width = (tl.load(entry + K + 1) // row_count).to(tl.int32)
            if shared is not None:
                width = tl.where(tl.load(shared + column), width, 0)
            offset = (start + tl.program_id(0).to(tl.int64) * ROWS) * width
            first = _address(entry + i, offset, DTYPE, False)
            second = _address(entry + j, offset, DTYPE, False)
            done = 0
            while done < width:
                within = done + tl.arange(0, WIDTH)[None, :]
                index = tl.arange(0, ROWS).to(tl.int64)[:, None] * width + within
                mask = (row[:, None] < rows) & (within < width)
                a, b = _load(first + index, mask, False), _load(second + index, mask, False)
                aa, ab, bb = aa + a * a, ab + a * b, bb + b * b
                done += WIDTH
            column += 1
        inner = tl.sum(ab, 1)
        tl.store(gram + (i * K + j) * rows + row, inner, mask=row < rows)
        tl.store(gram + (j * K + i) * rows + row, inner, mask=row < rows)
        # Of the pairs that compute a squared norm, only one writes it.
        if j == i + 1:
            tl.store(gram + (i * K + i) * rows + row, tl.sum(aa, 1), mask=row < rows)
        if i == K - 2:
            tl.store(gram + (j * K + j) * rows + row, tl.sum(bb, 1), mask=row < rows)


@triton.jit(do_not_specialize=["row_count", "start", "rows", "row_stride", "group_stride"])
def row_weighted_sum(
    table, row_count, start, rows, weights, row_stride, group_stride, shared, K: tl.constexpr,
    DTYPE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    entry = table + tl.program_id(1) * (K + 3)
    width = (tl.load(entry + K + 1) // row_count).to(tl.int32)
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    size = tl.minimum(ROWS, rows - first_row).to(tl.int32) * width
    done = 0
    while done < size:
        index = done + tl.arange(0, BLOCK)
        own = weights + (first_row + tl.minimum(index, size - 1) // width) * row_stride
        offset = (start + first_row) * width
        _blend(
            entry, offset, index, index < size, own, group_stride, shared, K, DTYPE, False, False
        )
        done += BLOCK
