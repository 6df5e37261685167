"""Gradient sign dropout."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gradsurgery.rules.base import CoordinateRule, RandomRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("graddrop")
@dataclass
class GradDrop(RandomRule, CoordinateRule):
    """Keeps, in each coordinate, either the positive or the negative values, by a weighted draw.

    The authors' layer, and LibMTL's, works at the features, multiplies by their signs and draws
    once for the whole batch. With `features=`, ours agrees for one sample of positive features.

    Args:
        seed: Seeds the rule's own generator.
        leak: The share of the dropped values that gets through all the same.
    """

    formula = "per coordinate, the sum of one sign's values, drawn in proportion to their size"
    paper = "Chen et al. 2020, arXiv:2010.06808"
    cost = "a draw per coordinate"
    output_scale = "sum"
    promises = ("scale_equivariant", "permutation_invariant")

    leak: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._expect(0 <= self.leak <= 1, "leak", "to be from 0 to 1")

    def combine(self, values: Tensor, groups: Groups) -> Tensor:
        positive, negative = values.clamp(min=0).sum(-2), values.clamp(max=0).sum(-2)
        generator, device = self.generator(groups, values.device), values.device
        draws = torch.rand(positive.shape, generator=generator, device=device, dtype=torch.float32)
        kept = torch.where(draws * (positive - negative) < positive, positive, negative)
        return kept.lerp(positive + negative, self.leak) if self.leak else kept
