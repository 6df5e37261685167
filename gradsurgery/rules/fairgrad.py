"""Fair resource allocation among the groups."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from gradsurgery.rules._solvers.bargaining import fair_weights
from gradsurgery.rules._solvers.geometry import times
from gradsurgery.rules.base import GramRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("fairgrad")
@dataclass
class FairGrad(GramRule):
    """Maximises the alpha-fair sum of the groups' gains.

    The result scales as s^((1−α)/(1+α)). Where no direction helps every group, it is zero. The
    authors' code is `times_k=True, max_norm=1`.

    Args:
        alpha: Near 0 gives the sum, 1 gives `nash_mtl`, and more favours the worst-off group.
        times_k: Multiplies the result by the number of groups.
        max_norm: Then shortens it to this length.
    """

    formula = "Σ wᵢ gᵢ with (J Jᵀ w)ᵢ = wᵢ^(−1/α)"
    paper = "Ban and Ji 2024, arXiv:2402.15638"
    cost = "Newton's method"
    promises = ("permutation_invariant", "non_conflicting")

    alpha: float = 2.0
    times_k: bool = False
    max_norm: float | None = None

    def __post_init__(self) -> None:
        self._expect(0.1 <= self.alpha <= 100, "alpha", "to be from 0.1 to 100")
        self._expect(self.max_norm is None or self.max_norm > 0, "max_norm", "to be positive")

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        weights = fair_weights(gram, self.alpha) * (groups.count if self.times_k else 1)
        if self.max_norm is None:
            return weights
        length = (weights * times(gram, weights)).sum(-1, keepdim=True).clamp(min=0).sqrt()
        return weights / (length / self.max_norm).clamp(min=1)
