"""Gradient vaccine."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gradsurgery.rules._solvers.geometry import norms_and_cosines
from gradsurgery.rules.base import GramRule, RandomRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("gradvac")
@dataclass
class GradVac(RandomRule, GramRule):
    """Raises each pair's cosine to its own moving average, and sums the results.

    It has no row scope: the averages of a row would not outlast densification. LibMTL's
    and TorchJD's code is `beta=0.5`.

    Args:
        seed: Seeds the order of the corrections, which matters from three groups on.
        beta: The weight of the newest cosine in each average. The paper uses 0.01.
    """

    formula = "as `pcgrad`, but up to the moving average of each pair's cosine instead of zero"
    paper = "Wang et al. 2021, arXiv:2010.05874"
    cost = "K steps"
    scopes = ("global", "param_group", "tensor")
    output_scale = "sum"
    remembers_units = True

    beta: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self._expect(0 <= self.beta <= 1, "beta", "to be from 0 to 1")

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        keys, state = _pair_keys(groups), self.state
        targets = gram.new_tensor([state.get(key, 0.0) for key in keys]).view(gram.shape)
        norms, cosines = norms_and_cosines(gram)
        identity = torch.eye(groups.count, dtype=gram.dtype, device=gram.device)
        # Row i makes up the i-th corrected gradient from the unit vectors.
        corrected = norms.diag_embed()
        for others in self.orders_of_others(groups):
            chosen = identity[others]
            inner = corrected @ cosines
            length = (inner * corrected).sum(-1, keepdim=True).clamp(min=0).sqrt()
            cosine = ((inner * chosen).sum(-1, keepdim=True) / length).nan_to_num(0.0).clamp(-1, 1)
            target = (targets * chosen).sum(-1, keepdim=True)
            # No finite correction reaches a cosine of one.
            reachable = target.clamp(-_MAX_TARGET, _MAX_TARGET)
            wanted = reachable * ((1 - cosine**2) / (1 - reachable**2)).sqrt()
            corrected = corrected + length * (wanted - cosine).clamp(min=0) * chosen
            targets = targets + self.beta * (cosine - target) * chosen
        for key, average in zip(keys, targets.flatten().tolist()):
            groups.round.remember(key, average)
        return corrected.sum(-2) / norms


_MAX_TARGET = 0.9999


def _pair_keys(groups: Groups) -> list[str]:
    names = [repr(name) for name in groups.round.names]
    if groups.members is None:
        members = [names] * len(groups.unit_names)
    else:
        members = [[names[index] for index in unit] for unit in groups.members.tolist()]
    return [
        f"{unit}: {first} to {second}"
        for unit, present in zip(groups.unit_names, members)
        for first in present
        for second in present
    ]
