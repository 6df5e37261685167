"""CPU loops over an address table. `sample` is an empty array that gives the element type.

Each is compiled once per dtype and cached on disk; sizes and group counts are plain arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import numpy.typing as npt
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])
Table = npt.NDArray[np.int64]
Array = npt.NDArray[Any]

_CHUNK = 16384
_BLOCK = 1024
_ROW_BLOCK = 256
_VALUES_PER_THREAD = 100_000


def _jit(**options: Any) -> Callable[[Function], Function]:
    # Sums may be reordered, which lets them vectorise; infinities and NaNs are still honoured.
    decorator = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy", **options)
    return cast(Callable[[Function], Function], decorator)


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(typing_context: Any, address: Any, sample: Any) -> Any:
    pointer = numba.types.CPointer(sample.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address, sample), generate


@_jit(inline="always")
def _at(table: Table, column: int, group: int, offset: int, sample: Array) -> Any:
    return _pointer(table[column, group] + offset * sample.itemsize, sample)


@_jit()
def _chunks(table: Table, threads: int) -> tuple[Table, int]:
    """(column, offset, length) of each chunk, and how many threads the job is worth."""
    count = values = 0
    for column in range(len(table)):
        count += (table[column, -1] + _CHUNK - 1) // _CHUNK
        values += table[column, -1]
    chunks = np.empty((count, 3), np.int64)
    index = 0
    for column in range(len(table)):
        for offset in range(0, table[column, -1], _CHUNK):
            chunks[index, 0], chunks[index, 1] = column, offset
            chunks[index, 2] = min(_CHUNK, table[column, -1] - offset)
            index += 1
    return chunks, max(1, min(threads, values * (table.shape[1] - 2) // _VALUES_PER_THREAD))


@_jit(inline="always")
def _pair_products(first: Any, second: Any, start: int, length: int) -> tuple[Any, Any, Any]:
    aa = ab = bb = 0.0
    for index in range(length):
        a, b = np.float64(first[start + index]), np.float64(second[start + index])
        aa += a * a
        ab += a * b
        bb += b * b
    return aa, ab, bb


@_jit()
def _add_products(
    table: Table, sample: Array, column: int, offset: int, length: int, gram: Array
) -> None:
    """Add to the upper triangle of `gram`, three groups by three so that each load is used thrice."""
    last = table.shape[1] - 3
    for i in range(0, last + 1, 3):
        a0 = _at(table, column, i, offset, sample)
        a1 = _at(table, column, min(i + 1, last), offset, sample)
        a2 = _at(table, column, min(i + 2, last), offset, sample)
        for j in range(i, last + 1, 3):
            b0 = _at(table, column, j, offset, sample)
            b1 = _at(table, column, min(j + 1, last), offset, sample)
            b2 = _at(table, column, min(j + 2, last), offset, sample)
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = 0.0
            for n in range(length):
                x0, x1, x2 = np.float64(a0[n]), np.float64(a1[n]), np.float64(a2[n])
                y0, y1, y2 = np.float64(b0[n]), np.float64(b1[n]), np.float64(b2[n])
                s00, s01, s02 = s00 + x0 * y0, s01 + x0 * y1, s02 + x0 * y2
                s10, s11, s12 = s10 + x1 * y0, s11 + x1 * y1, s12 + x1 * y2
                s20, s21, s22 = s20 + x2 * y0, s21 + x2 * y1, s22 + x2 * y2
            sums = (s00, s01, s02, s10, s11, s12, s20, s21, s22)
            for down in range(min(3, last + 1 - i)):
                for across in range(min(3, last + 1 - j)):
                    gram[i + down, j + across] += sums[3 * down + across]


@_jit()
def _gram_share(
    table: Table, sample: Array, chunks: Table, partial: Array, share: int, shares: int
) -> None:
    for chunk in range(len(chunks) * share // shares, len(chunks) * (share + 1) // shares):
        column, offset, length = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
        if table.shape[1] == 4:
            first, second = _at(table, column, 0, 0, sample), _at(table, column, 1, 0, sample)
            aa, ab, bb = _pair_products(first, second, offset, length)
            partial[chunk, 0, 0], partial[chunk, 0, 1], partial[chunk, 1, 1] = aa, ab, bb
        else:
            for done in range(0, length, 2 * _BLOCK):
                size = min(2 * _BLOCK, length - done)
                _add_products(table, sample, column, offset + done, size, partial[chunk])


@_jit()
def _zeros(first: int, second: int, third: int) -> Array:
    """Its own function, or `parallel=True` would wake the threads to fill it."""
    return np.zeros((first, second, third))


@_jit(parallel=True, cache=True)
def gram(table: Table, sample: Array, threads: int) -> Array:
    count = table.shape[1] - 2
    chunks, shares = _chunks(table, threads)
    partial = _zeros(len(chunks), count, count)
    if shares == 1:
        _gram_share(table, sample, chunks, partial, np.int64(0), shares)
    else:
        for share in numba.prange(shares):
            _gram_share(table, sample, chunks, partial, np.int64(share), shares)
    total = _zeros(len(table), count, count)
    for chunk in range(len(chunks)):
        column = chunks[chunk, 0]
        for i in range(count):
            for j in range(i, count):
                total[column, i, j] += partial[chunk, i, j]
                total[column, j, i] = total[column, i, j]
    return total


@_jit(inline="always")
def _blend_in_place(first: Any, second: Any, start: int, length: int, u: float, v: float) -> None:
    for index in range(length):
        first[start + index] = u * first[start + index] + v * second[start + index]


@_jit()
def _blend(
    table: Table,
    sample: Array,
    column: int,
    offset: int,
    length: int,
    weights: Array,
    scratch: Array,
) -> None:
    """Any number of groups, two at a time, through scratch memory that stays in the cache."""
    count = table.shape[1] - 2
    for done in range(0, length, _BLOCK):
        start, size = offset + done, min(_BLOCK, length - done)
        first, u = _at(table, column, 0, start, sample), weights[0] * (count % 2)
        for index in range(size):
            scratch[index] = u * first[index]
        for group in range(count % 2, count, 2):
            first, u = _at(table, column, group, start, sample), weights[group]
            second, v = _at(table, column, group + 1, start, sample), weights[group + 1]
            for index in range(size):
                scratch[index] += u * first[index] + v * second[index]
        output = _at(table, column, count, start, sample)
        for index in range(size):
            output[index] = scratch[index]


@_jit()
def _weighted_share(
    table: Table, sample: Array, chunks: Table, weights: Array, share: int, shares: int
) -> None:
    scratch = np.empty(_BLOCK)
    # Backwards, to begin with what the Gram pass has just left in the cache.
    stop = len(chunks) * share // shares - 1
    for chunk in range(len(chunks) * (share + 1) // shares - 1, stop, -1):
        column, offset, length = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
        own = weights[column % len(weights)]
        if table.shape[1] == 4 and table[column, 0] == table[column, 2]:
            first, second = _at(table, column, 0, 0, sample), _at(table, column, 1, 0, sample)
            _blend_in_place(first, second, offset, length, own[0], own[1])
        else:
            _blend(table, sample, column, offset, length, own, scratch)


@_jit(parallel=True, cache=True)
def weighted_sum(table: Table, sample: Array, threads: int, weights: Array) -> None:
    chunks, shares = _chunks(table, threads)
    if shares == 1:
        _weighted_share(table, sample, chunks, weights, np.int64(0), shares)
    else:
        for share in numba.prange(shares):
            _weighted_share(table, sample, chunks, weights, np.int64(share), shares)


@_jit(inline="always")
def _row_range(rows: int, share: int, shares: int) -> tuple[int, int]:
    return rows * share // shares, rows * (share + 1) // shares


@_jit(inline="always")
def _add_pair_rows(
    first: Any, second: Any, width: int, rows: int, aa: Any, ab: Any, bb: Any
) -> None:
    for row in range(rows):
        x, y, z = _pair_products(first, second, row * width, width)
        aa[row] += x
        ab[row] += y
        bb[row] += z


@_jit()
def _row_gram_share(
    table: Table, sample: Array, row_count: int, start: int, gram: Array, share: int, shares: int
) -> None:
    count = table.shape[1] - 2
    begin, end = _row_range(gram.shape[2], share, shares)
    scratch = np.empty((count, count))
    if count > 2:
        for row in range(begin, end):
            scratch[:] = 0
            for column in range(len(table)):
                width = table[column, -1] // row_count
                _add_products(table, sample, column, (start + row) * width, width, scratch)
            for i in range(count):
                for j in range(i, count):
                    gram[i, j, row] = gram[j, i, row] = scratch[i, j]
        return
    for low in range(begin, end, _ROW_BLOCK):
        rows = min(_ROW_BLOCK, end - low)
        aa, ab, ba, bb = gram[0, 0, low:], gram[0, 1, low:], gram[1, 0, low:], gram[1, 1, low:]
        for row in range(rows):
            aa[row] = ab[row] = bb[row] = 0
        for column in range(len(table)):
            width = table[column, -1] // row_count
            first = _at(table, column, 0, (start + low) * width, sample)
            second = _at(table, column, 1, (start + low) * width, sample)
            # With a constant width, the loop vectorises across rows.
            if width == 1:
                _add_pair_rows(first, second, 1, rows, aa, ab, bb)
            elif width == 3:
                _add_pair_rows(first, second, 3, rows, aa, ab, bb)
            elif width == 4:
                _add_pair_rows(first, second, 4, rows, aa, ab, bb)
            else:
                _add_pair_rows(first, second, width, rows, aa, ab, bb)
        for row in range(rows):
            ba[row] = ab[row]


@_jit(parallel=True, cache=True)
def row_gram(
    table: Table, sample: Array, threads: int, row_count: int, start: int, stop: int
) -> Array:
    count = table.shape[1] - 2
    gram = np.empty((count, count, stop - start))
    shares = max(1, min(threads, (stop - start) * count // 2000))
    if shares == 1:
        _row_gram_share(table, sample, row_count, start, gram, np.int64(0), shares)
    else:
        for share in numba.prange(shares):
            _row_gram_share(table, sample, row_count, start, gram, np.int64(share), shares)
    return gram


@_jit(inline="always")
def _blend_rows(first: Any, second: Any, width: int, rows: int, u: Array, v: Array) -> None:
    for row in range(rows):
        _blend_in_place(first, second, row * width, width, u[row], v[row])


@_jit()
def _row_weighted_share(
    table: Table, sample: Array, row_count: int, start: int, weights: Array, share: int, shares: int
) -> None:
    begin, end = _row_range(weights.shape[1], share, shares)
    scratch, own = np.empty(_BLOCK), np.empty(len(weights))
    for column in range(len(table)):
        width = table[column, -1] // row_count
        if len(weights) == 2 and table[column, 0] == table[column, 2]:
            first = _at(table, column, 0, (start + begin) * width, sample)
            second = _at(table, column, 1, (start + begin) * width, sample)
            u, v = weights[0, begin:], weights[1, begin:]
            if width == 1:
                _blend_rows(first, second, 1, end - begin, u, v)
            elif width == 3:
                _blend_rows(first, second, 3, end - begin, u, v)
            elif width == 4:
                _blend_rows(first, second, 4, end - begin, u, v)
            else:
                _blend_rows(first, second, width, end - begin, u, v)
        else:
            for row in range(begin, end):
                for group in range(len(weights)):
                    own[group] = weights[group, row]
                _blend(table, sample, column, (start + row) * width, width, own, scratch)


@_jit(parallel=True, cache=True)
def row_weighted_sum(
    table: Table, sample: Array, threads: int, row_count: int, start: int, weights: Array
) -> None:
    shares = max(1, min(threads, weights.size // 2000))
    if shares == 1:
        _row_weighted_share(table, sample, row_count, start, weights, np.int64(0), shares)
    else:
        for share in numba.prange(shares):
            _row_weighted_share(table, sample, row_count, start, weights, np.int64(share), shares)
