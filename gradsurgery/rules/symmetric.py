"""The symmetric projection of CrossGrad-GS."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from gradsurgery.rules.base import GramRule, Promise
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule
from gradsurgery.solvers.geometry import column_sums, squared_norms


@register_rule("symmetric")
@dataclass
class Symmetric(GramRule):
    """Removes from each gradient its component along every original that it conflicts with.

    Args:
        eps: Added to each squared norm, as in the paper. It switches the projection off for
            gradients shorter than its square root, so the default is none.
    """

    formula = "Σᵢ (gᵢ − Σⱼ min(gᵢ·gⱼ, 0) gⱼ / ‖gⱼ‖²)"
    paper = "CrossGrad-GS, arXiv:2605.00052"
    default_scope = "tensor"
    output_scale = "sum"
    promises = (
        "scale_equivariant",
        "permutation_invariant",
        "non_conflicting_pair",
        "linear_when_aligned",
        "sync_free_pair",
    )

    eps: float = 0.0

    def __post_init__(self) -> None:
        self._expect(0 <= self.eps < math.inf, "eps", "to be zero or more")

    def waived(self) -> tuple[Promise, ...]:
        return ("scale_equivariant", "non_conflicting_pair") if self.eps else ()

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        return projection_weights(gram, self.eps)


def projection_weights(gram: Tensor, eps: float = 0.0) -> Tensor:
    """The weights that project away every negative inner product."""
    squares = squared_norms(gram)
    if gram.shape[1] == 2:
        conflicts = gram[:, 0, 1:].clamp(max=0)
    else:
        conflicts = column_sums(gram.clamp(max=0))
    return 1 - conflicts / (squares + eps if eps else squares)
