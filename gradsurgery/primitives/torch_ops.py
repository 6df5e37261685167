"""The primitives in plain torch ops, for any device and dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from gradsurgery.primitives.base import Primitives
from gradsurgery.primitives.tiles import Tile, column_tiles, row_tiles


class TorchPrimitives(Primitives):
    def gram(self) -> Tensor:
        total = self._zeros(len(self.outputs), self.group_count, self.group_count)
        for tile in column_tiles(self.columns, self.outputs):
            lines = _line_grams(tile)
            if tile.line_counts is None:
                total[tile.first].add_(lines[0])
            else:
                # Unlike `index_add_`, this adds in a fixed order on a GPU too.
                counts = tile.line_counts_on(lines.device)
                sums = torch.segment_reduce(lines, "sum", lengths=counts, unsafe=True)
                total[tile.first : tile.first + len(counts)] = sums
        return total

    def weighted_sum(self, weights: Tensor) -> None:
        for tile in column_tiles(self.columns, self.outputs):
            _weighted_sum(tile, tile.per_line(weights))

    def row_gram(self, start: int, stop: int) -> Tensor:
        total = self._zeros(self.group_count, self.group_count, stop - start).permute(2, 0, 1)
        for tile in row_tiles(self.columns, self.outputs, start, stop):
            tile.of_rows(total).add_(_line_grams(tile))
        return total

    def row_weighted_sum(self, weights: Tensor, start: int) -> None:
        for tile in row_tiles(self.columns, self.outputs, start, start + len(weights)):
            _weighted_sum(tile, tile.of_rows(weights))

    def _zeros(self, *size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.float64, device=self.device)


def _line_grams(tile: Tile) -> Tensor:
    stack = tile.stacked(torch.float64)
    if len(stack) > 1:
        return stack @ stack.mT
    line = stack[0]
    if len(line) > 2:
        return (line @ line.T)[None]
    # Matrix kernels are slow on two long rows.
    a, b = line
    ab = a.dot(b)
    return torch.stack([a.dot(a), ab, ab, b.dot(b)]).view(1, 2, 2)


def _weighted_sum(tile: Tile, weights: Tensor) -> None:
    output = tile.output
    if output is not None and output.is_cpu and len(output) == 1 and output.itemsize >= 4:
        # Going through float64 would double a CPU's time, and only extreme weights need it.
        first, *others = factors = weights[0].tolist()
        if all(factor == 0 or 1e-30 < abs(factor) < 1e30 for factor in factors):
            torch.mul(tile.values[0], first, out=output)
            for values, factor in zip(tile.values[1:], others, strict=True):
                output.add_(values, alpha=factor)
            return
    _weighted_sum_in_float64(tile, weights)


def _weighted_sum_in_float64(tile: Tile, weights: Tensor) -> None:
    groups = tile.stacked(torch.float64).unbind(1)
    factors = weights.unsqueeze(-1).unbind(1)
    total = groups[0].mul_(factors[0])
    for group, factor in zip(groups[1:], factors[1:], strict=True):
        total.addcmul_(group, factor)
    tile.store(total)
