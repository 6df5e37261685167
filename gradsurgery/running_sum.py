"""The linear rules' total, which takes each group in as it arrives."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from gradsurgery.layout import add_into
from gradsurgery.rules import LinearRule


class RunningSum:
    """Adds in the order in which repeated `backward()` calls do, so it rounds as they do."""

    def __init__(self, start: list[Tensor | None], rule: LinearRule) -> None:
        self.totals, self.rule = start, rule
        self._shrinks = rule.factor(2) < 1
        self._reached = [0] * len(start)
        self._groups = 0
        self._narrow: dict[int, torch.dtype] = {}

    def add(self, gradients: Sequence[Tensor | None], *, owned: bool = True) -> None:
        """Tensors that are not `owned` are left as they are."""
        self._groups += 1
        into, added = [], []
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            self._reached[index] += 1
            total = self.totals[index]
            if total is None or total.is_sparse or gradient.is_sparse:
                self.totals[index] = add_into(total, gradient if owned else gradient.clone())
                continue
            if self._shrinks and total.itemsize == 2:
                # A half-precision sum could overflow where the mean does not.
                total = self.totals[index] = total.float()
                self._narrow[index] = gradient.dtype
            into.append(total)
            added.append(gradient)
        if into:
            torch._foreach_add_(into, added)

    def result(self, summed: Collection[int] = ()) -> list[Tensor | None]:
        """The totals, scaled unless one group alone reached them or they are to be `summed`."""
        factor = self.rule.factor(max(self._groups, 1))
        if factor != 1:
            dense = []
            for index, total in enumerate(self.totals):
                if total is None or self._reached[index] < 2 or index in summed:
                    continue
                if total.is_sparse:
                    total.mul_(factor)
                else:
                    dense.append(total)
            if dense:
                torch._foreach_mul_(dense, factor)
        for index, dtype in self._narrow.items():
            self.totals[index] = self.totals[index].to(dtype)  # type: ignore[union-attr]
        return self.totals
