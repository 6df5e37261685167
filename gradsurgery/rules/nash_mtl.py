"""Multi-task learning as a bargaining game."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsurgery.rules._solvers.bargaining import fair_weights
from gradsurgery.rules._solvers.geometry import RESOLUTION, squared_norms
from gradsurgery.rules.base import GramRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("nash_mtl")
@dataclass
class NashMTL(GramRule):
    """Maximises the product of the groups' gains.

    The result has length √K at any scale. Where no direction helps every group, it is zero. The
    authors' code is `max_norm=1`, to 1e-3 where their solver succeeds; it also weights the heads,
    and its `update_weights_every` is the wrapper's `refresh_every`.

    Args:
        max_norm: Shortens the result to this length.
    """

    formula = "Σ wᵢ gᵢ with (J Jᵀ w)ᵢ = 1 / wᵢ"
    paper = "Navon et al. 2022, arXiv:2202.01017"
    cost = "closed form for two groups, else Newton's method"
    promises = ("permutation_invariant", "non_conflicting", "sync_free_pair")

    max_norm: float | None = None

    def __post_init__(self) -> None:
        self._expect(self.max_norm is None or self.max_norm > 0, "max_norm", "to be positive")

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        if groups.count == 2:
            norms = squared_norms(gram).sqrt()
            agreement = 1 + gram[:, 0, 1:] / norms.prod(-1, keepdim=True)
            weights = torch.where(agreement > 4 * RESOLUTION, agreement.rsqrt() / norms, 0.0)
        else:
            weights = fair_weights(gram, alpha=1)
        if self.max_norm is None:
            return weights
        return weights * min(1, self.max_norm / math.sqrt(groups.count))
