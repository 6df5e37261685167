"""Dual-balancing multi-task learning."""

from __future__ import annotations

from torch import Tensor

from gradsurgery.rules._solvers.geometry import squared_norms
from gradsurgery.rules.base import GramRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("db_mtl")
class DBMTL(GramRule):
    """Gives the gradients of the log losses the length of the longest, and sums them.

    It is the authors' code (LibMTL) with `DB_beta=0`, except that heads keep the gradient of their
    loss, not of its logarithm. Their default of 0.9 averages each gradient over time, which takes
    K copies of the gradient as state, and is left out.
    """

    formula = "maxⱼ(‖gⱼ‖ / Lⱼ) Σ gᵢ / ‖gᵢ‖"
    paper = "Lin et al. 2023, arXiv:2308.12029"
    output_scale = "sum"
    promises = ("scale_equivariant", "permutation_invariant")
    minds_scaled_losses = True

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        groups.round.loss_values(self.name)
        norms, losses = squared_norms(gram).sqrt(), groups.lookup(groups.round.losses)
        # A loss of zero has no logarithm, and so no say in the length.
        return (norms / losses).masked_fill(losses == 0, 0).amax(-1, True) / norms
