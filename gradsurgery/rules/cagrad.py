"""Conflict-averse gradient descent."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gradsurgery.rules.base import GramRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule
from gradsurgery.solvers.geometry import (
    RESOLUTION,
    squared_norms,
)
from gradsurgery.solvers.least_norm import segment_weights
from gradsurgery.solvers.trust_ball import best_step_in_ball


@register_rule("cagrad")
@dataclass
class CAGrad(GramRule):
    """Finds, within a ball around the mean, the direction that helps the worst-off group most.

    Args:
        c: The ball's radius, as a share of the mean's length. Zero gives the mean.
        rescale: Divides the result by "1+c" or by "1+c^2", as the authors' code can.
    """

    formula = "the d that maximises minᵢ gᵢ·d with ‖d − g₀‖ ≤ c ‖g₀‖"
    paper = "Liu et al. 2021, arXiv:2110.14048"
    cost = "closed form for two groups, else a few quadratic programs"
    promises = ("scale_equivariant", "permutation_invariant", "sync_free_pair")

    c: float = 0.5
    rescale: Literal["none", "1+c", "1+c^2"] = "none"

    def __post_init__(self) -> None:
        self._expect(0 <= self.c < math.inf, "c", "to be zero or more")
        self._expect(self.rescale in self._divisors, "rescale", f"in {tuple(self._divisors)}")

    @property
    def _divisors(self) -> dict[str, float]:
        return {"none": 1, "1+c": 1 + self.c, "1+c^2": 1 + self.c**2}

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        closed_form = groups.count == 2 and self.c < 1
        step = _step_for_pair(gram, self.c) if closed_form else best_step_in_ball(gram, self.c)
        weights = step + 1 / groups.count
        return weights if self.rescale == "none" else weights / self._divisors[self.rescale]


def _step_for_pair(gram: Tensor, c: float) -> Tensor:
    """The step points at the best mix of the two, found along the line through both."""
    # Scaled so that the two squared norms add up to one.
    squares = squared_norms(gram)
    total = squares.sum(-1, keepdim=True)
    squares, inner = squares / total, gram[:, 0, 1:] / total
    others, product = squares.flip(-1), squares.prod(-1, keepdim=True)
    diameter = (inner * (2 * c * c) + c * c).clamp(min=0).sqrt()
    sine = (others - squares) / (diameter * (1 - 2 * inner).sqrt())
    cosine_squared = 1 - sine * sine
    area_squared = (product - inner * inner).clamp(min=0)
    on_line = torch.addcmul(others - inner, sine, (area_squared / cosine_squared).sqrt())
    mix = segment_weights(torch.where(cosine_squared > 0, on_line, sine))
    apart = (mix * mix * squares).sum(-1, keepdim=True)
    length_squared = torch.addcmul(apart, mix.prod(-1, keepdim=True), inner, value=2)
    return mix * (diameter * (4 * length_squared.maximum(apart * RESOLUTION)).rsqrt())
