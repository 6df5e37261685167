"""Columns cut into blocks of a bounded size, so that torch ops need little scratch memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsurgery._kernels import Column, float64_device
from gradsurgery._torch_compat import copy_each, is_cpu

_LINE = 512
# Beyond this, a CPU spends more on packing a tensor than on calling torch for it alone.
_LARGE_ON_CPU = 2**14


def tile_size(device: torch.device, group_count: int) -> int:
    """Values per group in one tile: within a CPU's cache, or enough to keep a GPU busy."""
    return (2**20 if device.type == "cpu" else 2**23) // max(2, min(group_count, 16))


@dataclass
class Tile:
    """The same lines of every group's gradient."""

    #: For each group, (lines, width).
    values: list[Tensor]
    #: Where the result goes: (lines, width) of the output itself, or else scattered `pieces`.
    output: Tensor | None
    #: The first column, or row, that the lines come from.
    first: int
    #: For packed columns, how many lines each one fills.
    line_counts: list[int] | None = None
    pieces: Sequence[Tensor] = ()
    #: For rows, the column that they come from.
    column: int = 0

    def stacked(self, dtype: torch.dtype) -> Tensor:
        """A copy as (lines, K, width)."""
        device = float64_device(self.values[0].device)
        stack = torch.empty((len(self.values), *self.values[0].shape), dtype=dtype, device=device)
        for slot, values in zip(stack.unbind(), self.values):
            slot.copy_(values.to(device))  # An Apple GPU cannot cast to float64 on the way.
        return stack.transpose(0, 1)

    def per_line(self, per_column: Tensor) -> Tensor:
        """Spread one entry for each column over this tile's lines."""
        lines = len(self.values[0])
        if len(per_column) == 1 or self.line_counts is None:
            index = 0 if len(per_column) == 1 else self.first
            return per_column[index : index + 1].expand(lines, *per_column.shape[1:])
        counts = self.line_counts_on(per_column.device)
        own = per_column[self.first : self.first + len(counts)]
        return own.repeat_interleave(counts, dim=0, output_size=lines)

    def of_rows(self, per_row: Tensor) -> Tensor:
        """This tile's entries of a table with one for each row of the block."""
        return per_row[self.first : self.first + len(self.values[0])]

    def line_counts_on(self, device: torch.device) -> Tensor:
        return torch.tensor(self.line_counts, device="cpu").to(device, non_blocking=True)

    def store(self, result: Tensor) -> None:
        target = self.pieces[0] if self.output is None else self.output
        if result.device != target.device or self.output is None:
            result = result.to(target.dtype).to(target.device)
        if self.output is not None:
            self.output.copy_(result)
            return
        sizes = [size for piece in self.pieces for size in (len(piece), -len(piece) % _LINE)]
        copy_each(list(self.pieces), list(result.reshape(-1).split_with_sizes(sizes)[::2]))


def column_tiles(columns: Sequence[Column], outputs: Sequence[Tensor]) -> Iterator[Tile]:
    """Large columns come as views; small ones are packed, so launches follow size, not count."""
    limit = tile_size(outputs[0].device, len(columns[0]))
    first = packed = 0
    for index, output in enumerate(outputs):
        size = output.numel()
        large = size > (_LARGE_ON_CPU if is_cpu(output) else limit // 4)
        if index > first and (large or packed + size > limit):
            yield _packed(columns[first:index], outputs[first:index], first)
            first, packed = index, 0
        if large:
            yield from _slices([*columns[index], output], index, limit)
            first = index + 1
        else:
            packed += size + -size % _LINE
    if first < len(outputs):
        yield _packed(columns[first:], outputs[first:], first)


def row_tiles(
    columns: Sequence[Column], outputs: Sequence[Tensor], start: int, stop: int
) -> Iterator[Tile]:
    """Tiles whose lines are rows; `first` counts from `start`."""
    limit = tile_size(outputs[0].device, len(columns[0]))
    for index, (column, output) in enumerate(zip(columns, outputs)):
        stride = max(1, limit // (output.numel() // len(output)))
        parts = [each.view(len(each), -1)[start:stop].split(stride) for each in (*column, output)]
        for number, (*values, target) in enumerate(zip(*parts)):
            yield Tile(values, target, number * stride, column=index)


def _slices(tensors: Sequence[Tensor], index: int, limit: int) -> Iterator[Tile]:
    parts = [tensor.view(1, -1).split(limit, dim=1) for tensor in tensors]
    for *values, output in zip(*parts):
        yield Tile(values, output, index)


def _packed(columns: Sequence[Column], outputs: Sequence[Tensor], first: int) -> Tile:
    sizes = [output.numel() for output in outputs]
    zeros = outputs[0].new_zeros(_LINE)
    pads = [zeros[: -size % _LINE] for size in sizes]
    values = [
        torch.cat([part for each, pad in zip(group, pads) for part in (each.view(-1), pad)]).view(
            -1, _LINE
        )
        for group in zip(*columns)
    ]
    line_counts = [-(-size // _LINE) for size in sizes]
    return Tile(values, None, first, line_counts, [output.view(-1) for output in outputs])
