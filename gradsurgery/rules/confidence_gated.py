"""Symmetric projection of clear conflicts only."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gradsurgery.rules._solvers.active_set import project_each
from gradsurgery.rules._solvers.geometry import column_sums, squared_norms
from gradsurgery.rules.base import GramRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule
from gradsurgery.rules.symmetric import pair_weights


@register_rule("confidence_gated")
@dataclass
class ConfidenceGated(GramRule):
    """Projects, per Gaussian, only the gradients that conflict strongly.

    Those have a cosine below `-threshold` to another. The CrossGrad-GS ablation names such a rule;
    this definition of it is our own.

    Args:
        threshold: From 0, which gives `symmetric`, to below 1, where it nears `sum`.
    """

    formula = "as `symmetric`, but gᵢ is projected only if some cos(gᵢ, gⱼ) < −threshold"
    paper = "Our definition, after the CrossGrad-GS ablation"
    cost = "closed form for two groups, else K quadratic programs"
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
        if groups.count == 2:
            return pair_weights(gram * (gram.abs() > bound))
        kept = torch.eye(groups.count, dtype=gram.dtype, device=gram.device)
        return column_sums(torch.where((gram < -bound).any(-1, True), project_each(gram), kept))
