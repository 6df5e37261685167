"""The kernels in plain torch ops, for any device and dtype.

They work on float64 copies, a tile at a time. Large float32 tensors of two groups are spared the
copy: their products are added in float32 over short runs, and in float64 across them.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from gradsurgery._kernels import Column, Kernels
from gradsurgery._kernels.tiles import Tile, column_tiles, row_tiles
from gradsurgery._torch_compat import cpu_rounds_products, is_cpu, segment_sums

# The sizes from which a tensor is worth calls of its own. On a GPU they include one wait.
_LARGE = {"cpu": 2**13, "cuda": 2**18}
_RUN = 512
_RUNS_IN_CACHE = 4096
# Beyond this squared cosine, rules would magnify float32's rounding.
_NEARLY_PARALLEL = 0.8


class TorchKernels(Kernels):
    def __init__(self, columns: Sequence[Column], outputs: Sequence[Tensor]) -> None:
        super().__init__(columns, outputs)
        sample = outputs[0]
        least = _LARGE.get(sample.device.type)
        self._large: list[int] = []
        if least and self.group_count == 2 and sample.dtype == torch.float32:
            self._large = [i for i, output in enumerate(outputs) if output.numel() >= least]

    def gram(self) -> Tensor:
        if not self._large:
            return _exact_grams(self.columns, self.outputs, self.device)
        pairs = [self.columns[index] for index in self._large]
        sums = products_by_runs(pairs) if is_cpu(self.outputs[0]) else products_by_dots(pairs)
        gram, settled = np.empty((len(self.outputs), 2, 2)), []
        for index, pair, (aa, ab, bb) in zip(self._large, pairs, sums):
            if _is_accurate(pair, aa, ab, bb):
                gram[index] = (aa, ab), (ab, bb)
                settled.append(index)
        rest, columns, outputs = self._without(settled)
        if rest:
            gram[rest] = _exact_grams(columns, outputs, self.device).cpu().numpy()
        return torch.from_numpy(gram)

    def weighted_sum(self, weights: Tensor) -> None:
        settled = []
        if self._large:
            listed, one = weights.tolist(), self.outputs[0].new_ones(1)
            for index in self._large:
                (a, b), (u, v) = self.columns[index], listed[index % len(listed)]
                if u == v == 1:
                    torch.add(a, b, out=self.outputs[index])
                    settled.append(index)
                elif _fit_float32([u, v]):
                    # The one torch op that forms u·a + v·b in a single pass.
                    first, output = a.view(1, -1), self.outputs[index]
                    output = first if output is a else output.view(1, -1)
                    torch.addr(first, one, b.view(-1), beta=u, alpha=v, out=output)
                    settled.append(index)
        rest, columns, outputs = self._without(settled)
        if rest:
            weights = (weights[rest] if settled and len(weights) > 1 else weights).to(self.device)
            for tile in column_tiles(columns, outputs):
                _weighted_sum(tile, tile.per_line(weights))

    def _without(self, settled: Sequence[int]) -> tuple[list[int], list[Column], list[Tensor]]:
        if len(settled) == len(self.outputs):
            return [], [], []
        rest = sorted(set(range(len(self.outputs))).difference(settled))
        return rest, [self.columns[i] for i in rest], [self.outputs[i] for i in rest]

    def row_gram(self, start: int, stop: int) -> Tensor:
        size = self.group_count, self.group_count, stop - start
        total = torch.zeros(size, dtype=torch.float64, device=self.device).permute(2, 0, 1)
        for tile in row_tiles(self.columns, self.outputs, start, stop):
            tile.of_rows(total).add_(self._unless_shared(tile, _line_grams(tile), 0))
        return total

    def row_weighted_sum(self, weights: Tensor, start: int) -> None:
        for tile in row_tiles(self.columns, self.outputs, start, start + len(weights)):
            _weighted_sum(tile, self._unless_shared(tile, tile.of_rows(weights), 1))

    def _unless_shared(self, tile: Tile, values: Tensor, fill: float) -> Tensor:
        return (
            values if self.shared is None else values.masked_fill(~self.shared[tile.column], fill)
        )


def products_by_runs(pairs: Sequence[Column]) -> list[list[float]]:
    """(a·a, a·b, b·b) of each pair on a CPU, whose own dot product drifts on long tensors."""
    parts: tuple[list[Tensor], ...] = ([], [], [], [], [])
    norms_a, inner, norms_b, ends_a, ends_b = parts
    run_starts, end_starts = [0], [0]
    norm, product = torch.linalg.vector_norm, _elementwise if cpu_rounds_products() else torch.bmm
    for a, b in pairs:
        runs, end = divmod(a.numel() - 1, _RUN)
        at_a, at_b = a.storage_offset(), b.storage_offset()
        for first in range(0, runs, _RUNS_IN_CACHE):
            count = min(_RUNS_IN_CACHE, runs - first)
            x = a.as_strided((count, 1, _RUN), (_RUN, _RUN, 1), at_a + first * _RUN)
            y = b.as_strided((count, _RUN, 1), (_RUN, 1, _RUN), at_b + first * _RUN)
            norms_a.append(norm(x, 2, 2, True))
            norms_b.append(norm(y, 2, 1, True))
            inner.append(product(x, y))
        ends_a.append(a.as_strided((end + 1, 1, 1), (1, 1, 1), at_a + runs * _RUN))
        ends_b.append(b.as_strided((end + 1, 1, 1), (1, 1, 1), at_b + runs * _RUN))
        run_starts.append(run_starts[-1] + runs)
        end_starts.append(end_starts[-1] + end + 1)
    values = torch.cat(norms_a + inner + norms_b + ends_a + ends_b).numpy().astype(np.float64)
    by_run = values[: 3 * run_starts[-1]].reshape(3, -1)
    ends = values[3 * run_starts[-1] :].reshape(2, -1)
    with np.errstate(invalid="ignore"):
        by_run[::2] *= by_run[::2]
        sums = np.add.reduceat(by_run, run_starts[:-1], 1)
        sums += np.add.reduceat(ends[:, None] * ends, end_starts[:-1], 2).reshape(4, -1)[[0, 1, 3]]
    return list(sums.T.tolist())


def _elementwise(x: Tensor, y: Tensor) -> Tensor:
    return (x * y.mT).sum(2, True)


def products_by_dots(pairs: Sequence[Column], run: int = 2**24) -> list[list[float]]:
    """The same on a GPU, where so many threads share a dot product that each one's run is short."""
    dots: list[Tensor] = []
    starts = []
    for a, b in pairs:
        starts.append(len(dots) // 3)
        for x, y in zip(a.view(-1).split(run), b.view(-1).split(run)):
            dots += x.dot(x), x.dot(y), y.dot(y)
    by_run = torch.stack(dots).cpu().double().numpy().reshape(-1, 3)
    with np.errstate(invalid="ignore"):
        return list(np.add.reduceat(by_run, starts).tolist())


def _is_accurate(pair: Column, aa: float, ab: float, bb: float) -> bool:
    """Whether float32 has neither overflowed, nor lost small values, nor blurred the angle."""
    for gradient, square in zip(pair, (aa, bb)):
        in_range = gradient.numel() * 1e-30 < square < 1e38
        if not in_range and (square != 0 or any(torch.aminmax(gradient))):
            return False
    return ab * ab <= _NEARLY_PARALLEL * aa * bb


def _exact_grams(
    columns: Sequence[Column], outputs: Sequence[Tensor], device: torch.device
) -> Tensor:
    count = len(columns[0])
    total = torch.zeros(len(outputs), count, count, dtype=torch.float64, device=device)
    for tile in column_tiles(columns, outputs):
        lines = _line_grams(tile)
        if tile.line_counts is None:
            total[tile.first].add_(lines[0])
        else:
            counts = tile.line_counts_on(lines.device)
            total[tile.first : tile.first + len(counts)] = segment_sums(lines, counts)
    return total


def _line_grams(tile: Tile) -> Tensor:
    stack = tile.stacked(torch.float64)
    if len(stack) > 1:
        return stack @ stack.mT
    line = stack[0]
    if len(line) != 2:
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
    if tile.output is None or sample.element_size() < 4 or sample.device != weights.device:
        return None
    if not is_cpu(sample):
        return weights  # A GPU mixes dtypes within the kernel.
    if len(weights) == 1 and _fit_float32(weights[0].tolist()):
        return weights.to(sample.dtype)
    return None


def _blend(groups: Sequence[Tensor], weights: Tensor, output: Tensor) -> Tensor:
    factors = weights.unsqueeze(-1).unbind(1)
    torch.mul(groups[0], factors[0], out=output)
    for group, factor in zip(groups[1:], factors[1:]):
        output.addcmul_(group, factor)
    return output


def _fit_float32(weights: Sequence[float]) -> bool:
    return all(weight == 0 or 1e-30 < abs(weight) < 1e30 for weight in weights)
