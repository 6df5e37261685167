"""Impartial multi-task learning, the gradient part."""

from __future__ import annotations

import torch
from torch import Tensor

from gradsurgery.rules._solvers.geometry import (
    RESOLUTION,
    norms_and_cosines,
    solve_cosines,
    squared_norms,
)
from gradsurgery.rules.base import GramRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("imtl_g")
class IMTLG(GramRule):
    """Takes the affine mix of the gradients that has the same projection on each of them.

    It is LibMTL's IMTL without the learnt loss scales. Where no direction helps every group, the
    result is zero.
    """

    formula = "Σ aᵢ gᵢ with Σ aᵢ = 1 and equal projections on every gᵢ"
    paper = "Liu et al., ICLR 2021"
    cost = "closed form for two groups, else an eigendecomposition"
    output_scale = "mean"
    promises = (
        "scale_equivariant",
        "permutation_invariant",
        "non_conflicting_pair",
        "sync_free_pair",
    )

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        if groups.count == 2:
            inverse_norms = squared_norms(gram).rsqrt()
            return inverse_norms / inverse_norms.sum(-1, keepdim=True)
        norms, cosines = norms_and_cosines(gram)
        direction, unreachable = solve_cosines(cosines, torch.ones_like(norms))
        mix = direction / norms
        total = mix.sum(-1, keepdim=True)
        # Where no vector has equal non-zero projections, only zero has equal ones.
        solvable = (unreachable < 1e-10) & (total.abs() > RESOLUTION * mix.abs().amax(-1, True))
        return torch.where(solvable, mix / total, 0.0)
