"""Fixed weights."""

from __future__ import annotations

from dataclasses import dataclass

from gradsurgery.rules.base import SCOPES, LossRule
from gradsurgery.rules.groups import PerGroup, Round, checked_per_group
from gradsurgery.rules.registry import register_rule


@register_rule("weighted")
@dataclass
class Weighted(LossRule):
    """Sums the losses with fixed weights.

    In a scope other than global it acts on each unit, as the rules that look at gradients do.

    Args:
        weights: One number for each group, by name or in order. All ones by default.
    """

    formula = "Σ wᵢ gᵢ"
    scopes = SCOPES
    weighs_ahead = True
    output_scale = "sum"
    promises = ("scale_equivariant", "sync_free_pair")

    weights: PerGroup | None = None

    def __post_init__(self) -> None:
        if self.weights is not None:
            self.weights = checked_per_group(self.weights, "weights", positive=False)

    def begin(self, round: Round) -> None:
        if self.weights is not None:
            round.in_order(self.weights)

    def loss_weights(self, round: Round) -> list[float]:
        return [1.0] * len(round.names) if self.weights is None else round.in_order(self.weights)
