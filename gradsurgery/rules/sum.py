"""Plain accumulation."""

from __future__ import annotations

from gradsurgery.rules.base import LinearRule
from gradsurgery.rules.registry import register_rule


@register_rule("sum")
class Sum(LinearRule):
    """Adds the gradients. In `grouped`, that is bit for bit what repeated `backward()` gives."""

    formula = "Σ gᵢ"
    output_scale = "sum"
    promises = (
        "scale_equivariant",
        "permutation_invariant",
        "linear_when_aligned",
        "sync_free_pair",
    )

    def factor(self, group_count: int) -> float:
        return 1.0
