"""Unconflicting projection of gradients."""

from __future__ import annotations

from torch import Tensor

from gradsurgery.rules._solvers.active_set import project_each
from gradsurgery.rules._solvers.geometry import squared_norms, times
from gradsurgery.rules.base import PreferenceRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("upgrad")
class UPGrad(PreferenceRule):
    """Projects each gradient on the cone of directions that conflict with none, and averages.

    The default is the authors' TorchJD, without its epsilons.

    Args:
        preference: Weights for that average, by name or in order.
    """

    formula = "Σ π(gᵢ) / K, π the projection on {d : gⱼ·d ≥ 0 for all j}"
    paper = "Quinton and Rey 2024, arXiv:2406.16232"
    cost = "closed form for two groups, else K quadratic programs"
    output_scale = "mean"
    promises = (
        "scale_equivariant",
        "permutation_invariant",
        "non_conflicting",
        "linear_when_aligned",
        "sync_free_pair",
    )

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        shares = groups.shares(self.preference)
        if groups.count == 2:
            return shares - times(gram.clamp(max=0), shares) / squared_norms(gram)
        return times(project_each(gram).mT, shares)
