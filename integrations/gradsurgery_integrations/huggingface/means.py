"""Each loss's running mean, for the Trainer's logs."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor


class LossMeans:
    """Weighted means by name, which stay on the device until they are read."""

    def __init__(self, *, finite_only: bool) -> None:
        self._finite_only = finite_only
        self._sums: dict[Hashable, Tensor] = {}

    def add(self, name: Hashable, value: Tensor, weight: float) -> None:
        entry = weight * torch.stack([value, torch.ones_like(value)])
        if self._finite_only:
            entry = torch.where(value.isfinite(), entry, 0)
        self._sums[name] = self._sums.get(name, 0) + entry

    def take(self, accelerator: Any, prefix: str) -> dict[str, float]:
        """The means over all ranks since the last call, which every rank must make."""
        sums, self._sums = accelerator.reduce(self._sums, "sum"), {}
        return {f"{prefix}_{name}": float(total / weight) for name, (total, weight) in sums.items()}
