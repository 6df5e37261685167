"""Random gradient weighting."""

from __future__ import annotations

import torch
from torch import Tensor

from gradsurgery.rules.base import GramRule, RandomRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("random")
class Random(RandomRule, GramRule):
    """Averages the gradients with weights drawn afresh each round.

    Args:
        seed: Seeds the rule's own generator.
    """

    formula = "Σ softmax(z)ᵢ gᵢ, z standard normal"
    paper = "Lin et al. 2022, arXiv:2111.10603"
    output_scale = "mean"

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        generator = self.generator(groups, gram.device)
        size = (groups.count, len(gram))
        draws = torch.randn(size, generator=generator, device=gram.device, dtype=torch.float32)
        return draws.softmax(0, dtype=gram.dtype).T
