"""Fixed weights."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from gradsurgery.rules.base import GramRule
from gradsurgery.rules.groups import Groups, PerGroup, Round, checked_per_group
from gradsurgery.rules.registry import register_rule


@register_rule("weighted")
@dataclass
class Weighted(GramRule):
    """Sums the gradients with fixed weights.

    Args:
        weights: One number for each group, by name or in order. All ones by default.
    """

    formula = "Σ wᵢ gᵢ"
    output_scale = "sum"
    promises = ("scale_equivariant", "sync_free_pair")

    weights: PerGroup | None = None

    def __post_init__(self) -> None:
        if self.weights is not None:
            self.weights = checked_per_group(self.weights, "weights", positive=False)

    def begin(self, round: Round) -> None:
        if self.weights is not None:
            round.in_order(self.weights)

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        if self.weights is None:
            return gram.new_ones(gram.shape[:2])
        return groups.lookup(self.weights).expand(gram.shape[:2])
