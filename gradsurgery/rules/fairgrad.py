"""Fair resource allocation among the groups."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from gradsurgery.rules._solvers.bargaining import fair_weights
from gradsurgery.rules.base import GramRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("fairgrad")
@dataclass
class FairGrad(GramRule):
    """Maximises the α-fair sum of the groups' gains. The result scales as s^((1−α)/(1+α)).

    Where no direction helps every group, the result is zero.

    Args:
        alpha: Near 0 gives the sum, 1 gives `nash_mtl`, and more favours the worst-off group.
    """

    formula = "Σ wᵢ gᵢ with (J Jᵀ w)ᵢ = wᵢ^(−1/α)"
    paper = "Ban and Ji 2024, arXiv:2402.15638"
    cost = "Newton's method"
    promises = ("permutation_invariant", "non_conflicting")

    alpha: float = 2.0

    def __post_init__(self) -> None:
        self._expect(0.1 <= self.alpha <= 100, "alpha", "to be from 0.1 to 100")

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        return fair_weights(gram, self.alpha)
