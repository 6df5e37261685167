"""The primitives in plain torch ops, for any device and dtype."""

from __future__ import annotations

from collections.abc import Sequence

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
    output, direct = tile.output, _direct_weights(tile, weights)
    if output is not None and direct is not None:
        _blend(tile.values, direct, output)
    else:
        groups = tile.stacked(torch.float64).unbind(1)
        tile.store(_blend(groups, weights, groups[0]))


def _direct_weights(tile: Tile, weights: Tensor) -> Tensor | None:
    """Weights with which to work on the gradients themselves, sparing a float64 copy of them."""
    sample = tile.values[0]
    if tile.output is None or sample.itemsize < 4 or sample.device != weights.device:
        return None
    if not sample.is_cpu:
        return weights  # A GPU mixes dtypes within the kernel.
    if len(weights) == 1 and all(w == 0 or 1e-30 < abs(w) < 1e30 for w in weights[0].tolist()):
        return weights.to(sample.dtype)
    return None


def _blend(groups: Sequence[Tensor], weights: Tensor, output: Tensor) -> Tensor:
    factors = weights.unsqueeze(-1).unbind(1)
    torch.mul(groups[0], factors[0], out=output)
    for group, factor in zip(groups[1:], factors[1:], strict=True):
        output.addcmul_(group, factor)
    return output
