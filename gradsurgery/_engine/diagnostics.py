"""What one round's gradients looked like, as numbers for a logger."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradsurgery.rules import Round


class RoundDiagnostics:
    """Measures before the gradients are overwritten; reads the device only when asked."""

    def __init__(self, round: Round) -> None:
        self._names = [str(name) for name in round.names]
        self._loss_scale = round.loss_scale
        self._labels: Sequence[str] = ()
        self._whole: Tensor | None = None
        self._by_row: Tensor | None = None
        self._weights: Tensor | None = None
        self._row_blocks: list[Tensor] = []

    def see_tensors(
        self, labels: Sequence[str], whole: Tensor | None, by_row: Tensor | None
    ) -> None:
        """The Gram matrices of the tensors taken whole, then of those taken by row."""
        self._labels, self._whole, self._by_row = labels, whole, by_row

    def see_weights(self, weights: Tensor) -> None:
        """One row for each tensor taken whole, or one for all."""
        self._weights = weights

    def see_rows(self, gram: Tensor, weights: Tensor | None) -> None:
        """Keep a block's counts of conflicting and of meeting pairs, and its summed weights."""
        present = gram.diagonal(0, 1, 2) > 0
        counts = present.sum(1)
        totals = [(gram < 0).sum()[None], (counts * (counts - 1)).sum()[None], present.sum(0)]
        if weights is not None:
            totals.append((weights * present).sum(0))
        self._row_blocks.append(torch.cat([total.double() for total in totals]))

    def as_dict(self) -> dict[str, float]:
        flat: dict[str, float] = {}
        grams = [] if self._whole is None else self._whole.tolist()
        weights = [] if self._weights is None else self._weights.tolist()
        weights *= len(grams) if len(weights) == 1 else 1
        if self._by_row is not None:
            grams += self._by_row.tolist()
        if self._row_blocks:
            conflicts, pairs, *sums = torch.stack(self._row_blocks).sum(0).tolist()
            flat["row_conflict_rate"] = conflicts / max(pairs, 1)
            present, weighted = sums[: len(self._names)], sums[len(self._names) :]
            mean = [total / max(count, 1) for total, count in zip(weighted, present)]
            weights += [mean] * (len(grams) - len(weights))
        scale = 1.0 if self._loss_scale is None else float(self._loss_scale)
        for index, label in enumerate(self._labels):
            gram = grams[index]
            if sum(row[i] != 0 for i, row in enumerate(gram)) > 1:
                flat.update(self._figures(label, gram, weights[index] if weights else (), scale))
        rates = [rate for key, rate in flat.items() if key.startswith("conflict_rate/")]
        flat["conflict_rate"] = sum(rates) / max(len(rates), 1)
        return flat

    def _figures(
        self, label: str, gram: Sequence[Sequence[float]], weights: Sequence[float], scale: float
    ) -> Iterator[tuple[str, float]]:
        names, norms = self._names, [math.sqrt(row[i]) for i, row in enumerate(gram)]
        for name, norm in zip(names, norms):
            yield f"norm/{label}/{name}", norm / scale
        for name, weight in zip(names, weights):
            yield f"weight/{label}/{name}", weight
        present = [i for i, norm in enumerate(norms) if 0 < norm < math.inf]
        pairs = list(itertools.combinations(present, 2))
        for i, j in pairs:
            yield f"cosine/{label}/{names[i]},{names[j]}", gram[i][j] / norms[i] / norms[j]
        if pairs:
            yield f"conflict_rate/{label}", sum(gram[i][j] < 0 for i, j in pairs) / len(pairs)
