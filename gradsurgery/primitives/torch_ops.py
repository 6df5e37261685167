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
                total[tile.first].add_(lines.sum(0))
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
            lines = _line_grams(tile)
            total[tile.first : tile.first + len(lines)].add_(lines)
        return total

    def row_weighted_sum(self, weights: Tensor, start: int) -> None:
        for tile in row_tiles(self.columns, self.outputs, start, start + len(weights)):
            _weighted_sum(tile, weights[tile.first : tile.first + len(tile.values[0])])

    def _zeros(self, *size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.float64, device=self.device)


def _line_grams(tile: Tile) -> Tensor:
    stack = tile.stacked(torch.float64)
    if stack.shape[1] > 3:
        return stack @ stack.mT
    # Matrix kernels are slow on so few rows.
    return torch.stack([(stack * group.unsqueeze(1)).sum(-1) for group in stack.unbind(1)], 1)


def _weighted_sum(tile: Tile, weights: Tensor) -> None:
    groups = tile.stacked(torch.float64).unbind(1)
    factors = weights.unsqueeze(-1).unbind(1)
    total = groups[0].mul_(factors[0])
    for group, factor in zip(groups[1:], factors[1:], strict=True):
        total.addcmul_(group, factor)
    tile.store(total)
