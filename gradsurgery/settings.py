"""How the wrapper's rounds are to be reconciled."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsurgery.inner import InnerOptimizers
from gradsurgery.rules import Rule, Scope
from gradsurgery.units import tensors_with_rows


@dataclasses.dataclass
class Settings:
    inner: InnerOptimizers
    rule: Rule
    scope: Scope
    excluded: set[Hashable]
    per_row: set[Hashable]
    scaler: Any

    def loss_scale(self) -> Tensor | None:
        if self.scaler is None or not self.scaler.is_enabled():
            return None
        scale: Tensor = self.scaler.scale(torch.ones((), device=self.inner.parameters()[0].device))
        return scale

    def row_indices(self, parameters: Sequence[Tensor], excluded: Collection[int]) -> list[int]:
        if self.scope != "row":
            return []
        if not self.per_row:
            return tensors_with_rows(
                [None if i in excluded else p for i, p in enumerate(parameters)]
            )
        indices = self.inner.indices_of(self.per_row)
        if len(sizes := {parameters[index].shape[:1] for index in indices}) > 1 or () in sizes:
            found = [tuple(parameters[index].shape) for index in indices]
            raise ValueError(f"per_row: expected tensors of one leading size, found {found}.")
        return indices
