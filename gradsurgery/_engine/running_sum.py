"""A weighted sum that takes each group in as it arrives, for rules that need no Gram matrix."""

from __future__ import annotations

from typing import Collection, Sequence

import torch
from torch import Tensor

from gradsurgery._torch_compat import add_each, scale_each


class RunningSum:
    """Adds in the order in which repeated `backward()` calls do, so it rounds as they do.

    Args:
        start: The tensors that the groups are added to, or None for each.
        summed: The indices at which all weights are one.
        scaled: Whether any weight or factor will differ from one.
        in_place: Whether a gradient may be written over.
    """

    def __init__(
        self,
        start: list[Tensor | None],
        summed: Collection[int] = (),
        *,
        scaled: bool,
        in_place: bool = True,
    ) -> None:
        self.totals, self._summed = start, summed
        self._scaled, self._in_place = scaled, in_place
        #: Where one group has arrived so far, its weight, which has not been applied yet.
        self._alone: dict[int, float] = {}
        self._narrow: dict[int, torch.dtype] = {}

    def add(self, gradients: Sequence[Tensor | None], weight: float = 1.0) -> None:
        """A gradient is only read where the total is dense already."""
        into, added = [], []
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            total = self.totals[index]
            if total is None:
                self.totals[index] = gradient if self._in_place else gradient.clone()
                self._alone[index] = weight
                continue
            own = 1.0 if index in self._summed else weight
            if self._scaled and index not in self._summed:
                total = self._weighted(index, total)
            if total.is_sparse or gradient.is_sparse:
                self.totals[index] = add_into(total, gradient * own)
            elif own == weight:
                into.append(total)
                added.append(gradient)
            else:
                total.add_(gradient)
        add_each(into, added, alpha=weight)

    def _weighted(self, index: int, total: Tensor) -> Tensor:
        if total.element_size() == 2:
            # A half-precision sum could overflow where the mean does not.
            self._narrow[index] = total.dtype
            total = self.totals[index] = total.float()
        weight = self._alone.pop(index, 1.0)
        return total if weight == 1 else total.mul_(weight)

    def result(self, factor: float = 1.0, *, heads_apart: bool = False) -> list[Tensor | None]:
        """The totals times `factor`. With `heads_apart`, one group's alone is not weighted."""
        if self._scaled:
            pending = {} if heads_apart else self._alone
            factors = [
                1.0 if index in self._summed else factor * pending.get(index, 1.0)
                for index in range(len(self.totals))
            ]
            scale_in_place(self.totals, factors)
        for index, dtype in self._narrow.items():
            self.totals[index] = self.totals[index].to(dtype)  # type: ignore[union-attr]
        return self.totals


def scale_in_place(gradients: Sequence[Tensor | None], factors: Sequence[float]) -> None:
    dense, own = [], []
    for gradient, factor in zip(gradients, factors):
        if gradient is None or factor == 1:
            continue
        if gradient.is_sparse:
            gradient.mul_(factor)
        else:
            dense.append(gradient)
            own.append(float(factor))
    scale_each(dense, own)


def add_into(total: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    """The sum, written over one of the two, with None as zero."""
    if total is None or gradient is None:
        return gradient if total is None else total
    if total.is_sparse and not gradient.is_sparse:
        return gradient.add_(total)
    return total.add_(gradient)
