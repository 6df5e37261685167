"""The coordinate-wise trimmed mean."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gradsurgery.rules.base import CoordinateRule
from gradsurgery.rules.groups import Groups, Round
from gradsurgery.rules.registry import register_rule


@register_rule("trimmed_mean")
@dataclass
class TrimmedMean(CoordinateRule):
    """Averages each coordinate without its largest and smallest values.

    It agrees with TorchJD's.

    Args:
        trim: How many values to drop at each end. By default one, or none for two groups. A unit
            that some groups sit out drops as many as leave one value.
    """

    formula = "per coordinate, the mean without the `trim` largest and smallest values"
    paper = "Yin et al. 2018, arXiv:1803.01498"
    cost = "2 K `trim` comparisons per coordinate"
    output_scale = "mean"
    promises = ("scale_equivariant", "permutation_invariant", "sync_free_pair")

    trim: int | None = None

    def __post_init__(self) -> None:
        valid = self.trim is None or (isinstance(self.trim, int) and self.trim >= 0)
        self._expect(valid, "trim", "to be a whole number")

    def begin(self, round: Round) -> None:
        count = len(round.names)
        self._expect(2 * (self.trim or 0) < count, "trim", f"below half of the {count} groups")

    def combine(self, values: Tensor, groups: Groups) -> Tensor:
        trim = min(1 if self.trim is None else self.trim, (groups.count - 1) // 2)
        if trim == 0:
            return values.mean(-2)
        # Element-wise comparisons are far quicker than sorting along so short an axis.
        kept = list(values.unbind(-2))
        for _ in range(trim):
            low, high = torch.minimum(kept[0], kept[1]), torch.maximum(kept[0], kept[1])
            between = []
            for value in kept[2:]:
                between.append(value.clamp(low, high))
                low, high = torch.minimum(low, value), torch.maximum(high, value)
            kept = between
        return sum(kept[1:], kept[0]) / len(kept)
