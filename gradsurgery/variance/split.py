"""The result of a variance estimate, and what it means for training."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

#: Below this share of the variance, perfect pairing saves less than a tenth of the renders.
MATTERS_FROM = 0.1


@dataclasses.dataclass(frozen=True)
class VarianceSplit:
    """Variances are summed over all coordinates."""

    within: float
    between: float
    within_by_group: dict[Hashable, float]
    #: `between / (within + between)`, and a 95% interval for it.
    between_share: float
    between_share_interval: tuple[float, float]
    #: The predicted variance of the mean of two samples from different groups.
    balanced_pair: float

    @property
    def one_view(self) -> float:
        return self.within + self.between

    @property
    def random_pair(self) -> float:
        return self.one_view / 2

    @property
    def groups_matter(self) -> bool:
        return self.between_share >= MATTERS_FROM

    @property
    def verdict(self) -> str:
        low, high = self.between_share_interval
        advice = (
            "Pairing and surgery may matter" if self.groups_matter else "Accumulation is enough"
        )
        doubt = " More samples could change this." if low < MATTERS_FROM <= high else ""
        return (
            f"{advice}: {self.between_share:.0%} of the gradient variance lies between the groups "
            f"(95% interval {low:.0%} to {high:.0%}).{doubt}"
        )
