"""The symmetric projection of CrossGrad-GS."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsurgery.rules._solvers.active_set import project_each
from gradsurgery.rules._solvers.geometry import column_sums, squared_norms
from gradsurgery.rules.base import GramRule, Promise
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("symmetric")
@dataclass
class Symmetric(GramRule):
    """Projects each gradient on the directions that conflict with no group, and sums the results.

    For two groups this is the paper's formula: each loses its component along the other, if they
    conflict. For more it is K times `upgrad`. The default scope is our reading of the paper, which
    counts conflicts per tensor.

    Args:
        eps: Added to each squared norm, as in the paper. It switches the projection off for
            gradients shorter than its square root, so the default is none.
    """

    formula = "Σ π(gᵢ), π as for `upgrad`; for two groups, π(a) = a − min(a·b, 0) b / ‖b‖²"
    paper = "CrossGrad-GS, arXiv:2605.00052"
    cost = "closed form for two groups, else K quadratic programs"
    default_scope = "tensor"
    output_scale = "sum"
    promises = (
        "scale_equivariant",
        "permutation_invariant",
        "non_conflicting",
        "linear_when_aligned",
        "sync_free_pair",
    )

    eps: float = 0.0

    def __post_init__(self) -> None:
        self._expect(0 <= self.eps < math.inf, "eps", "to be zero or more")

    def waived(self) -> tuple[Promise, ...]:
        return ("scale_equivariant", "non_conflicting") if self.eps else ()

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        if self.eps:
            gram = gram + self.eps * torch.eye(groups.count, dtype=gram.dtype, device=gram.device)
        return pair_weights(gram) if groups.count == 2 else column_sums(project_each(gram))


def pair_weights(gram: Tensor) -> Tensor:
    """The weights that project two conflicting gradients away from each other."""
    return 1 - gram[:, 0, 1:].clamp(max=0) / squared_norms(gram)
