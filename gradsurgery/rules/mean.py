"""The plain average."""

from __future__ import annotations

from gradsurgery.rules.base import LinearRule
from gradsurgery.rules.registry import register_rule


@register_rule("mean")
class Mean(LinearRule):
    """Averages the gradients. A group whose gradient is zero still counts."""

    formula = "g₀ = Σ gᵢ / K"
    output_scale = "mean"
    promises = (
        "scale_equivariant",
        "permutation_invariant",
        "linear_when_aligned",
        "sync_free_pair",
    )

    def factor(self, group_count: int) -> float:
        return 1 / group_count
