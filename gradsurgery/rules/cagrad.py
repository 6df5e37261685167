"""Conflict-averse gradient descent."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsurgery.rules._solvers.active_set import segment_weights
from gradsurgery.rules._solvers.geometry import RESOLUTION
from gradsurgery.rules._solvers.trust_ball import best_step_in_ball
from gradsurgery.rules.base import GramRule, Promise
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("cagrad")
@dataclass
class CAGrad(GramRule):
    """Finds, within a ball around the mean, the direction that helps the worst-off group most.

    The authors' code for NYUv2 and Cityscapes is `rescale="1+c^2", times_k=True`, and that for
    their toy problem `rescale="1+c"`; ours agrees to 3e-4. Where many directions are equally good,
    the result is the one nearest to the mean.

    Args:
        c: The ball's radius, as a share of the mean's length. Zero gives the mean.
        rescale: Divides the result by "1+c" or by "1+c^2".
        times_k: Multiplies the result by the number of groups.
    """

    formula = "the d that maximises minᵢ gᵢ·d with ‖d − g₀‖ ≤ c ‖g₀‖"
    paper = "Liu et al. 2021, arXiv:2110.14048"
    cost = "closed form for two groups, else a few quadratic programs"
    promises = ("scale_equivariant", "permutation_invariant", "sync_free_pair")

    c: float = 0.5
    rescale: str = "none"
    times_k: bool = False

    def __post_init__(self) -> None:
        self._expect(0 <= self.c < math.inf, "c", "to be zero or more")
        self._expect(self.rescale in self._divisors, "rescale", f"in {tuple(self._divisors)}")

    @property
    def _divisors(self) -> dict[str, float]:
        return {"none": 1, "1+c": 1 + self.c, "1+c^2": 1 + self.c**2}

    def waived(self) -> tuple[Promise, ...]:
        return ("sync_free_pair",) if self.c >= 1 else ()

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        closed_form = groups.count == 2 and self.keeps("sync_free_pair")
        step = _step_for_pair(gram, self.c) if closed_form else best_step_in_ball(gram, self.c)
        weights = step + 1 / groups.count
        divisor = self._divisors[self.rescale] / (groups.count if self.times_k else 1)
        return weights if divisor == 1 else weights / divisor


def _step_for_pair(gram: Tensor, c: float) -> Tensor:
    """The step points at the best mix of the two, found along the line through both."""
    aa, ab, _, bb = gram.permute(1, 2, 0).flatten(0, 1)
    scale = (aa + bb).reciprocal_()
    aa, ab, bb = aa * scale, ab * scale, bb * scale
    twice = ab + ab
    diameter_squared = (twice + 1).clamp_(min=0).mul_(c * c)
    # The best mix lies off the line's nearest point to zero; the angle's tangent is lean / √room.
    lean = bb - aa
    room = diameter_squared.addcmul(diameter_squared, twice, value=-1).addcmul_(
        lean, lean, value=-1
    )
    area_squared = (aa * bb).addcmul_(ab, ab, value=-1).clamp_(min=RESOLUTION**20)
    # Without room the shift is as large as it gets, which selects one end of the segment.
    shift = room.clamp_(min=0).div_(area_squared).rsqrt_().mul_(lean).clamp_(-2, 2)
    mix = segment_weights(torch.stack([(bb - ab).add_(shift), (aa - ab).sub_(shift)]).T)
    first, second = mix.unbind(1)
    apart = (first * first).mul_(aa).addcmul_(second * second, bb)
    length_squared = apart.addcmul(first * second, twice).clamp_(min=apart.mul_(RESOLUTION))
    return mix.mul_(length_squared.div_(diameter_squared).rsqrt_().mul_(0.5).unsqueeze(1))
