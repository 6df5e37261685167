"""Smooth Tchebycheff scalarisation."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradsurgery.rules.base import LossRule, Promise
from gradsurgery.rules.groups import PerGroup, Round, checked_per_group, softmax
from gradsurgery.rules.registry import register_rule


@register_rule("stch")
@dataclass
class STCH(LossRule):
    """Descends a smooth maximum of the losses, and so favours the worst-off group.

    Args:
        mu: The smoothing. Near zero gives the largest loss alone, and large values their mean.
        preference: The factors λ, by name or in order, scaled to sum to one. Equal by default.
        ideal: Each loss's best value z, by name or in order. Zero by default.
    """

    formula = "∇ μ log Σ exp(λᵢ (Lᵢ − zᵢ) / μ)"
    paper = "Lin et al. 2024, arXiv:2402.19078"
    promises = ("scale_equivariant", "permutation_invariant")

    mu: float = 1.0
    preference: PerGroup | None = None
    ideal: PerGroup | None = None

    def __post_init__(self) -> None:
        self._expect(0 < self.mu < math.inf, "mu", "to be positive")
        if self.preference is not None:
            self.preference = checked_per_group(self.preference, "preference", positive=True)
        if self.ideal is not None:
            self.ideal = checked_per_group(self.ideal, "ideal", positive=False)

    @property
    def minds_scaled_losses(self) -> bool:
        return True

    def waived(self) -> tuple[Promise, ...]:
        return () if self.preference is None and self.ideal is None else ("permutation_invariant",)

    def loss_weights(self, round: Round) -> list[float]:
        losses = round.loss_values(self.name, signed=True)
        wanted = [1.0] * len(losses) if self.preference is None else round.in_order(self.preference)
        ideal = [0.0] * len(losses) if self.ideal is None else round.in_order(self.ideal)
        factors = [each / sum(wanted) for each in wanted]
        gaps = [factor * (loss - best) for factor, loss, best in zip(factors, losses, ideal)]
        shares = softmax([gap / self.mu for gap in gaps])
        return [factor * share for factor, share in zip(factors, shares)]
