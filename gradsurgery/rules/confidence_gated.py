"""Symmetric projection of clear conflicts only."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from gradsurgery.rules.base import GramRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule
from gradsurgery.rules.symmetric import projection_weights
from gradsurgery.solvers.geometry import squared_norms


@register_rule("confidence_gated")
@dataclass
class ConfidenceGated(GramRule):
    """Projects, per Gaussian, only the pairs whose cosine is below `-threshold`.

    The CrossGrad-GS ablation names such a rule; this definition of it is our own.

    Args:
        threshold: From 0, which gives `symmetric`, to below 1, where it nears `sum`.
    """

    formula = "`symmetric` over the pairs with cos(gᵢ, gⱼ) < −threshold"
    paper = "Our definition, after the CrossGrad-GS ablation"
    default_scope = "row"
    output_scale = "sum"
    promises = (
        "scale_equivariant",
        "permutation_invariant",
        "linear_when_aligned",
        "sync_free_pair",
    )

    threshold: float = 0.3

    def __post_init__(self) -> None:
        self._expect(0 <= self.threshold < 1, "threshold", "to be at least 0 and below 1")

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        norms = squared_norms(gram).sqrt()
        bound = norms.unsqueeze(-1) * (norms.unsqueeze(-2) * self.threshold)
        return projection_weights(gram * (gram.abs() > bound))
