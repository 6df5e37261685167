"""The kernels on a CPU: loops over an address table, so that one call covers every column.

`sample` is an empty array that gives the element type. Each loop is compiled once per dtype and
cached on disk; sizes and group counts are plain arguments.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from gradsurgery._kernels import Column, Kernels, address_table, numba_rows
from gradsurgery._kernels.numba_runtime import (
    BLOCK,
    Array,
    Table,
    blend_in_place,
    cached,
    jit,
    on_threads,
    pair_products,
    share_of,
    signed,
    thread_count,
    values_at,
)

_CHUNK = 16384
_RUN = 32
_VALUES_PER_THREAD = 100_000
_TYPE_SAMPLES = {torch.float32: np.empty(0, np.float32), torch.float64: np.empty(0, np.float64)}


class NumbaKernels(Kernels):
    def __init__(self, columns: Sequence[Column], outputs: Sequence[Tensor]) -> None:
        super().__init__(columns, outputs)
        self._table, self._threads = address_table(columns, outputs), thread_count()

    def _run(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        sample = _TYPE_SAMPLES[self.outputs[0].dtype]
        return on_threads(self._threads, kernel, self._table, sample, self._threads, *arguments)

    def gram(self) -> Tensor:
        return torch.from_numpy(self._run(_gram))

    def weighted_sum(self, weights: Tensor) -> None:
        self._run(_weighted_sum, weights.cpu().contiguous().numpy())

    def row_gram(self, start: int, stop: int) -> Tensor:
        gram = self._run(numba_rows.row_gram, len(self.outputs[0]), start, stop)
        return torch.from_numpy(gram.transpose(2, 0, 1))

    def row_weighted_sum(self, weights: Tensor, start: int) -> None:
        by_group = np.ascontiguousarray(weights.numpy().T)
        self._run(numba_rows.row_weighted_sum, len(self.outputs[0]), start, by_group)


@jit()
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


@jit()
def _add_products(
    table: Table, sample: Array, column: int, offset: int, length: int, gram: Array
) -> None:
    """Add to the upper triangle of `gram`, in 3 x 3 tiles that use each load thrice."""
    last = table.shape[1] - 3
    for i in range(0, last + 1, 3):
        a0 = values_at(table, column, i, offset, sample)
        a1 = values_at(table, column, min(i + 1, last), offset, sample)
        a2 = values_at(table, column, min(i + 2, last), offset, sample)
        for j in range(i, last + 1, 3):
            b0 = values_at(table, column, j, offset, sample)
            b1 = values_at(table, column, min(j + 1, last), offset, sample)
            b2 = values_at(table, column, min(j + 2, last), offset, sample)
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


@jit()
def _gram_share(
    table: Table, sample: Array, chunks: Table, partial: Array, share: int, shares: int
) -> None:
    for chunk in range(*share_of(len(chunks), share, shares)):
        column, offset, length = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
        if table.shape[1] == 4:
            first, second = (
                values_at(table, column, 0, 0, sample),
                values_at(table, column, 1, 0, sample),
            )
            aa, ab, bb = pair_products(first, second, offset, length)
            partial[chunk, 0, 0], partial[chunk, 0, 1], partial[chunk, 1, 1] = aa, ab, bb
        else:
            for done in range(0, length, 2 * BLOCK):
                size = min(2 * BLOCK, length - done)
                _add_products(table, sample, column, offset + done, size, partial[chunk])


@jit()
def _zeros(first: int, second: int, third: int) -> Array:
    """Its own function, or `parallel=True` would wake the threads to fill it."""
    return np.zeros((first, second, third))


@cached
@jit(parallel=True)
def _gram(table: Table, sample: Array, threads: int) -> Array:
    count = table.shape[1] - 2
    chunks, shares = _chunks(table, threads)
    partial = _zeros(len(chunks), count, count)
    if shares == 1:
        _gram_share(table, sample, chunks, partial, signed(0), shares)
    else:
        for share in numba.prange(shares):
            _gram_share(table, sample, chunks, partial, signed(share), shares)
    total = _zeros(len(table), count, count)
    for chunk in range(len(chunks)):
        column = chunks[chunk, 0]
        for i in range(count):
            for j in range(i, count):
                total[column, i, j] += partial[chunk, i, j]
                total[column, j, i] = total[column, i, j]
    return total


@jit()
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
    for done in range(0, length, BLOCK):
        start, size = offset + done, min(BLOCK, length - done)
        first, u = values_at(table, column, 0, start, sample), weights[0] * (count % 2)
        for index in range(size):
            scratch[index] = u * first[index]
        for group in range(count % 2, count, 2):
            first, u = values_at(table, column, group, start, sample), weights[group]
            second, v = values_at(table, column, group + 1, start, sample), weights[group + 1]
            for index in range(size):
                scratch[index] += u * first[index] + v * second[index]
        output = values_at(table, column, count, start, sample)
        for index in range(size):
            output[index] = scratch[index]


@jit()
def _weighted_share(
    table: Table, sample: Array, chunks: Table, weights: Array, share: int, shares: int
) -> None:
    scratch = np.empty(BLOCK)
    begin, end = share_of(len(chunks), share, shares)
    for step in range(end - begin):
        # From the end, which the Gram pass has just left in the cache, but in runs that go
        # forwards, which the prefetcher needs.
        chunk = max(begin, end - (step // _RUN + 1) * _RUN) + step % _RUN
        column, offset, length = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
        own = weights[column % len(weights)]
        if table.shape[1] == 4 and table[column, 0] == table[column, 2]:
            first, second = (
                values_at(table, column, 0, 0, sample),
                values_at(table, column, 1, 0, sample),
            )
            blend_in_place(first, second, offset, length, own[0], own[1])
        else:
            _blend(table, sample, column, offset, length, own, scratch)


@cached
@jit(parallel=True)
def _weighted_sum(table: Table, sample: Array, threads: int, weights: Array) -> None:
    chunks, shares = _chunks(table, threads)
    if shares == 1:
        _weighted_share(table, sample, chunks, weights, signed(0), shares)
    else:
        for share in numba.prange(shares):
            _weighted_share(table, sample, chunks, weights, signed(share), shares)
