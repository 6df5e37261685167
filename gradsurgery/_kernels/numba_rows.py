"""CPU loops that give each row a Gram matrix and weights of its own."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from gradsurgery._kernels.numba_runtime import (
    BLOCK,
    Array,
    Table,
    blend_in_place,
    cached,
    jit,
    pair_products,
    share_of,
    signed,
    values_at,
)

_HARMONICS = 45  # The widest tensor of a Gaussian.


@jit(inline="always")
def _add_pair_rows(
    first: Any, second: Any, width: int, rows: int, aa: Any, ab: Any, bb: Any
) -> None:
    for row in range(rows):
        x, y, z = pair_products(first, second, row * width, width)
        aa[row] += x
        ab[row] += y
        bb[row] += z


@jit()
def _pair_rows(
    table: Table, sample: Array, row_count: int, start: int, i: int, j: int, sums: Any
) -> None:
    """Fill `sums` with the products aa, ab and bb of groups i and j, for rows from `start` on."""
    aa, ab, bb = sums
    rows = len(aa)
    for row in range(rows):
        aa[row] = ab[row] = bb[row] = 0
    for column in range(len(table)):
        width = table[column, -1] // row_count
        first = values_at(table, column, i, start * width, sample)
        second = values_at(table, column, j, start * width, sample)
        # With a constant width, the loop vectorises across rows.
        if width == 1:
            _add_pair_rows(first, second, 1, rows, aa, ab, bb)
        elif width == 3:
            _add_pair_rows(first, second, 3, rows, aa, ab, bb)
        elif width == 4:
            _add_pair_rows(first, second, 4, rows, aa, ab, bb)
        elif width == _HARMONICS:
            _add_pair_rows(first, second, _HARMONICS, rows, aa, ab, bb)
        else:
            _add_pair_rows(first, second, width, rows, aa, ab, bb)


@jit()
def _row_gram_share(
    table: Table, sample: Array, row_count: int, start: int, gram: Array, share: int, shares: int
) -> None:
    count = table.shape[1] - 2
    begin, end = share_of(gram.shape[2], share, shares)
    # Two groups are read once, in long runs; more are read again and again, from the cache.
    block = 4096 if count == 2 else 256
    for low in range(begin, end, block):
        high = min(low + block, end)
        for i in range(count):
            for j in range(i + 1, count):
                sums = gram[i, i, low:high], gram[i, j, low:high], gram[j, j, low:high]
                _pair_rows(table, sample, row_count, start + low, i, j, sums)
                mirror = gram[j, i, low:high]
                for row in range(high - low):
                    mirror[row] = sums[1][row]


@cached
@jit(parallel=True)
def row_gram(
    table: Table, sample: Array, threads: int, row_count: int, start: int, stop: int
) -> Array:
    count = table.shape[1] - 2
    gram = np.empty((count, count, stop - start))
    shares = max(1, min(threads, (stop - start) * count // 2000))
    if shares == 1:
        _row_gram_share(table, sample, row_count, start, gram, signed(0), shares)
    else:
        for share in numba.prange(shares):
            _row_gram_share(table, sample, row_count, start, gram, signed(share), shares)
    return gram


@jit(inline="always")
def _blend_rows(first: Any, second: Any, width: int, rows: int, u: Array, v: Array) -> None:
    for row in range(rows):
        blend_in_place(first, second, row * width, width, u[row], v[row])


@jit()
def _blend_any_rows(
    table: Table, sample: Array, column: int, width: int, start: int, weights: Array, rows: Any
) -> None:
    """Any number of groups, through scratch memory that stays in the cache."""
    block = max(1, BLOCK // width)
    scratch = np.empty(block * width)
    for low in range(rows[0], rows[1], block):
        count = min(block, rows[1] - low)
        scratch[:] = 0
        for group in range(len(weights)):
            values = values_at(table, column, group, (start + low) * width, sample)
            for row in range(count):
                weight, first = weights[group, low + row], np.uint64(row * width)
                for index in range(np.uint64(width)):
                    scratch[first + index] += weight * values[first + index]
        output = values_at(table, column, len(weights), (start + low) * width, sample)
        for index in range(count * width):
            output[index] = scratch[index]


@jit()
def _row_weighted_share(
    table: Table, sample: Array, row_count: int, start: int, weights: Array, share: int, shares: int
) -> None:
    begin, end = share_of(weights.shape[1], share, shares)
    for column in range(len(table)):
        width = table[column, -1] // row_count
        if len(weights) == 2 and table[column, 0] == table[column, 2]:
            first = values_at(table, column, 0, (start + begin) * width, sample)
            second = values_at(table, column, 1, (start + begin) * width, sample)
            u, v = weights[0, begin:], weights[1, begin:]
            if width == 1:
                _blend_rows(first, second, 1, end - begin, u, v)
            elif width == 3:
                _blend_rows(first, second, 3, end - begin, u, v)
            elif width == 4:
                _blend_rows(first, second, 4, end - begin, u, v)
            elif width == _HARMONICS:
                _blend_rows(first, second, _HARMONICS, end - begin, u, v)
            else:
                _blend_rows(first, second, width, end - begin, u, v)
        else:
            _blend_any_rows(table, sample, column, width, start, weights, (begin, end))


@cached
@jit(parallel=True)
def row_weighted_sum(
    table: Table, sample: Array, threads: int, row_count: int, start: int, weights: Array
) -> None:
    shares = max(1, min(threads, weights.size // 2000))
    if shares == 1:
        _row_weighted_share(table, sample, row_count, start, weights, signed(0), shares)
    else:
        for share in numba.prange(shares):
            _row_weighted_share(table, sample, row_count, start, weights, signed(share), shares)
