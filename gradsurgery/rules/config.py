"""Conflict-free inverse gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from gradsurgery.rules._solvers.geometry import (
    RESOLUTION,
    norms_and_cosines,
    solve_cosines,
    squared_norms,
    times,
)
from gradsurgery.rules.base import PreferenceRule, Promise
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("config")
class ConFIG(PreferenceRule):
    """Takes the direction at an equal angle to every gradient, as long as their projections on it.

    The default is the authors' `ConFIG_update`.

    Args:
        preference: The wanted ratios of the direction's cosines, by name or in order.
    """

    formula = "(Σ gᵢ·v) v, v the unit vector along pinv([gᵢ / ‖gᵢ‖]) 1"
    paper = "Liu et al. 2025, arXiv:2408.11104"
    cost = "closed form for two groups, else an eigendecomposition"
    output_scale = "sum"
    promises = (
        "scale_equivariant",
        "permutation_invariant",
        "non_conflicting_pair",
        "sync_free_pair",
    )

    def waived(self) -> tuple[Promise, ...]:
        return (*super().waived(), "sync_free_pair") if self.preference is not None else ()

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        if groups.count == 2 and self.keeps("sync_free_pair"):
            norms = squared_norms(gram).sqrt()
            return norms.mean(-1, keepdim=True) / norms
        norms, cosines = norms_and_cosines(gram)
        direction, _ = solve_cosines(cosines, groups.shares(self.preference))
        along = times(cosines, direction)
        length_squared = (direction * along).sum(-1, keepdim=True)
        stretch = (norms * along).sum(-1, keepdim=True) / length_squared
        return torch.where(length_squared > RESOLUTION**2, direction * stretch / norms, 0.0)
