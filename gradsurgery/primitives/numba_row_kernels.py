"""CPU loops that give each row a Gram matrix and weights of its own."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from gradsurgery.primitives.numba_intrinsics import LANES, jit, row_blend, row_products
from gradsurgery.primitives.numba_kernels import (
    BLOCK,
    Array,
    Table,
    add_products,
    blend,
    blend_in_place,
    pair_products,
    share_of,
    values_at,
)

_ROW_BLOCK = 4096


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
def _row_gram_share(
    table: Table, sample: Array, row_count: int, start: int, gram: Array, share: int, shares: int
) -> None:
    count = table.shape[1] - 2
    begin, end = share_of(gram.shape[2], share, shares)
    scratch = np.empty((count, count))
    if count > 2:
        for row in range(begin, end):
            scratch[:] = 0
            for column in range(len(table)):
                width = table[column, -1] // row_count
                add_products(table, sample, column, (start + row) * width, width, scratch)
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
            first = values_at(table, column, 0, (start + low) * width, sample)
            second = values_at(table, column, 1, (start + low) * width, sample)
            # With a constant width, the loop vectorises across rows.
            if width == 1:
                _add_pair_rows(first, second, 1, rows, aa, ab, bb)
            elif width == 3:
                _add_pair_rows(first, second, 3, rows, aa, ab, bb)
            elif width == 4:
                _add_pair_rows(first, second, 4, rows, aa, ab, bb)
            elif width < LANES:
                _add_pair_rows(first, second, width, rows, aa, ab, bb)
            else:
                for row in range(rows):
                    x, y, z = row_products(first, second, row * width, width)
                    aa[row], ab[row], bb[row] = aa[row] + x, ab[row] + y, bb[row] + z
        for row in range(rows):
            ba[row] = ab[row]


@jit(parallel=True, cache=True)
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


@jit(inline="always")
def _blend_rows(first: Any, second: Any, width: int, rows: int, u: Array, v: Array) -> None:
    for row in range(rows):
        blend_in_place(first, second, row * width, width, u[row], v[row])


@jit()
def _row_weighted_share(
    table: Table, sample: Array, row_count: int, start: int, weights: Array, share: int, shares: int
) -> None:
    begin, end = share_of(weights.shape[1], share, shares)
    scratch, own = np.empty(BLOCK), np.empty(len(weights))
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
            elif width < LANES:
                _blend_rows(first, second, width, end - begin, u, v)
            else:
                for row in range(end - begin):
                    row_blend(first, second, row * width, width, u[row], v[row])
        else:
            for row in range(begin, end):
                for group in range(len(weights)):
                    own[group] = weights[group, row]
                blend(table, sample, column, (start + row) * width, width, own, scratch)


@jit(parallel=True, cache=True)
def row_weighted_sum(
    table: Table, sample: Array, threads: int, row_count: int, start: int, weights: Array
) -> None:
    shares = max(1, min(threads, weights.size // 2000))
    if shares == 1:
        _row_weighted_share(table, sample, row_count, start, weights, np.int64(0), shares)
    else:
        for share in numba.prange(shares):
            _row_weighted_share(table, sample, row_count, start, weights, np.int64(share), shares)
