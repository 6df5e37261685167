"""What one round's gradients looked like, as numbers for a logger."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsurgery.reconciliation import Reconciliation
from gradsurgery.rules import LinearRule, Rule


class RoundDiagnostics:
    """Measures before the gradients are overwritten; reads the device only when asked."""

    def __init__(self, work: Reconciliation, labels: Sequence[str]) -> None:
        self._names = [str(name) for name in work.round.names]
        self._loss_scale = work.round.loss_scale
        by_row = work.row_indices
        self._labels = [labels[index] for index in (*work.whole_indices, *by_row)]
        self._grams = [work.gram()] if work.whole_indices else []
        if by_row:
            self._grams.append(work.gram_of(work.rows, by_row))
        self._weights: list[Tensor] = []
        self._row_tensors = len(by_row)
        self._row_blocks: list[Tensor] = []

    def see_rows(self, gram: Tensor, weights: Tensor | None) -> None:
        """Keep a block's counts of conflicting and of meeting pairs, and its summed weights."""
        present = gram.diagonal(0, 1, 2) > 0
        counts = present.sum(1)
        totals = [(gram < 0).sum()[None], (counts * (counts - 1)).sum()[None], present.sum(0)]
        if weights is not None:
            totals.append((weights * present).sum(0))
        self._row_blocks.append(torch.cat([total.double() for total in totals]))

    def see_weights(self, rule: Rule, work: Reconciliation) -> None:
        size = len(work.whole_indices), len(self._names)
        if isinstance(rule, LinearRule):
            self._weights = [torch.full(size, rule.factor(size[1]), dtype=torch.float64)]
        elif work.weights is not None:
            self._weights = [work.weights.expand(size)]

    def as_dict(self) -> dict[str, float]:
        flat: dict[str, float] = {}
        scale = 1.0 if self._loss_scale is None else float(self._loss_scale)
        grams = [gram for batch in self._grams for gram in batch.tolist()]
        weights = [unit for batch in self._weights for unit in batch.tolist()]
        if self._row_blocks:
            conflicts, pairs, *sums = torch.stack(self._row_blocks).sum(0).tolist()
            flat["row_conflict_rate"] = conflicts / max(pairs, 1)
            present, weighted = sums[: len(self._names)], sums[len(self._names) :]
            mean = [total / max(count, 1) for total, count in zip(weighted, present, strict=False)]
            weights += [mean] * self._row_tensors
        rates = []
        for label, gram, own in itertools.zip_longest(self._labels, grams, weights, fillvalue=()):
            norms = [math.sqrt(gram[i][i]) for i in range(len(gram))]
            for name, norm in zip(self._names, norms, strict=True):
                flat[f"norm/{label}/{name}"] = norm / scale
            for name, weight in zip(self._names, own, strict=False):
                flat[f"weight/{label}/{name}"] = weight
            present = [i for i, norm in enumerate(norms) if 0 < norm < math.inf]
            cosines = {
                f"cosine/{label}/{self._names[i]},{self._names[j]}": gram[i][j]
                / norms[i]
                / norms[j]
                for i, j in itertools.combinations(present, 2)
            }
            flat.update(cosines)
            if cosines:
                rates.append(sum(cosine < 0 for cosine in cosines.values()) / len(cosines))
                flat[f"conflict_rate/{label}"] = rates[-1]
        flat["conflict_rate"] = sum(rates) / max(len(rates), 1)
        return flat
