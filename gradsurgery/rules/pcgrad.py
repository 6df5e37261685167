"""Projecting conflicting gradients."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gradsurgery.rules._solvers.geometry import squared_norms
from gradsurgery.rules.base import GramRule, RandomRule
from gradsurgery.rules.groups import Groups, Round
from gradsurgery.rules.registry import register_rule
from gradsurgery.rules.symmetric import pair_weights


@register_rule("pcgrad")
@dataclass
class PCGrad(RandomRule, GramRule):
    """Projects each gradient away from the others one after another, and sums the results.

    The default follows the paper, and the authors' code is `shuffle=False`.

    Args:
        seed: Seeds the order of the projections, which matters from three groups on.
        shuffle: If false, each gradient meets all K originals, its own too, in the groups' order.
    """

    formula = "Σ pᵢ; pᵢ starts as gᵢ and loses min(pᵢ·gⱼ, 0) gⱼ / ‖gⱼ‖² for each j in random order"
    paper = "Yu et al. 2020, arXiv:2001.06782"
    cost = "closed form for two groups, else K steps"
    output_scale = "sum"
    promises = (
        "scale_equivariant",
        "non_conflicting_pair",
        "linear_when_aligned",
        "sync_free_pair",
    )

    shuffle: bool = True

    def begin(self, round: Round) -> None:
        if len(round.names) > 2:
            super().begin(round)

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        if groups.count == 2:
            return pair_weights(gram)
        identity = torch.eye(groups.count, dtype=gram.dtype, device=gram.device)
        # Row i holds the weights that make up the i-th projected gradient.
        projected = identity.expand_as(gram)
        along = gram / squared_norms(gram).unsqueeze(-1)
        in_order = torch.arange(groups.count, device=gram.device).expand_as(identity).T
        for others in self.orders_of_others(groups) if self.shuffle else in_order:
            overlap = (projected * along.index_select(1, others)).sum(-1, keepdim=True)
            projected = projected - overlap.clamp(max=0) * identity[others]
        return projected.sum(-2)
