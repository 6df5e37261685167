"""The mean, projected on the dual cone."""

from __future__ import annotations

from torch import Tensor

from gradsurgery.rules._solvers.active_set import project_on_dual_cone
from gradsurgery.rules._solvers.geometry import squared_norms, times
from gradsurgery.rules.base import PreferenceRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("dualproj")
class DualProj(PreferenceRule):
    """Takes the direction nearest to the mean that conflicts with no group.

    The default is GEM's projection with a margin of zero, and TorchJD's without its epsilons.

    Args:
        preference: Weights for that mean, by name or in order.
    """

    formula = "π(g₀), π as for `upgrad`"
    paper = "Lopez-Paz and Ranzato 2017, arXiv:1706.08840"
    cost = "closed form for two groups, else a quadratic program"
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
            # A mix of two gradients conflicts with at most one of them.
            return shares - times(gram, shares).clamp(max=0) / squared_norms(gram)
        return project_on_dual_cone(gram, shares.unsqueeze(-2)).squeeze(-2)
