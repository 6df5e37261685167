"""Random loss weighting."""

from __future__ import annotations

import random

import torch
from torch import Tensor

from gradsurgery.rules.base import SCOPES, LossRule, RandomRule
from gradsurgery.rules.groups import Groups, Round, softmax
from gradsurgery.rules.registry import register_rule


@register_rule("random")
class Random(RandomRule, LossRule):
    """Averages the losses with weights drawn afresh each round.

    It is RLW in the authors' LibMTL, in distribution. In a scope other than global it acts on each
    unit, as the rules that look at gradients do.

    Args:
        seed: Seeds the rule's own generator.
    """

    formula = "Σ softmax(z)ᵢ gᵢ, z standard normal"
    paper = "Lin et al. 2022, arXiv:2111.10603"
    scopes = SCOPES
    weighs_ahead = True
    skips_zero_groups = True
    output_scale = "mean"

    def loss_weights(self, round: Round) -> list[float]:
        # One after another, so that a group that joins later changes no earlier draw.
        draws = random.Random(self._key())
        return softmax(round.in_order([draws.gauss(0, 1) for _ in round.listed or round.names]))

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        generator = self.generator(groups, gram.device)
        size = (groups.count, len(gram))
        draws = torch.randn(size, generator=generator, device=gram.device, dtype=torch.float32)
        return draws.softmax(0, dtype=gram.dtype).T
