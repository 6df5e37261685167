"""What is kept of one group's samples."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

BLOCKS = 16
SKETCH_SIZE = 32749  # A prime, so that no tensor's row length lines up with it.


class RunningMoments:
    """Welford's running mean, and sums over interleaved blocks of a sketch for the jackknife."""

    def __init__(self) -> None:
        self.count, self.squares = 0, 0.0
        self.means: dict[int, Tensor] = {}
        self.block_sums = torch.zeros(BLOCKS, SKETCH_SIZE, dtype=torch.float64, device="cpu")
        self.block_squares = torch.zeros(BLOCKS, dtype=torch.float64, device="cpu")

    def add(self, sample: Mapping[int, Tensor], sketch: Tensor) -> None:
        self.block_sums[self.count % BLOCKS] += sketch
        self.block_squares[self.count % BLOCKS] += sketch.square().sum()
        self.count += 1
        for index in sorted(sample.keys() | self.means.keys()):
            if index not in self.means:
                self.means[index] = torch.zeros_like(sample[index])
            mean = self.means[index]
            change = sample[index] - mean if index in sample else -mean
            self.squares += squared_norm(change) * (1 - 1 / self.count)
            mean.add_(change, alpha=1 / self.count)

    def sketch_without(self, block: int | None) -> tuple[Tensor, float, int]:
        """The sketches' mean, variance and number, with one block left out."""
        total, squares, count = self.block_sums.sum(0), float(self.block_squares.sum()), self.count
        if block is not None:
            total, squares = (
                total - self.block_sums[block],
                squares - float(self.block_squares[block]),
            )
            count -= len(range(block, self.count, BLOCKS))
        mean = total / count
        return mean, (squares - count * squared_norm(mean)) / max(count - 1, 1), count


def squared_norm(vector: Tensor) -> float:
    return sum(float(part.double().square().sum()) for part in vector.split(2**20))
