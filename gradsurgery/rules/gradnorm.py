"""Gradient normalisation."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from gradsurgery.rules._solvers.geometry import squared_norms
from gradsurgery.rules.base import GramRule
from gradsurgery.rules.groups import Groups, Round
from gradsurgery.rules.registry import register_rule


@register_rule("gradnorm")
@dataclass
class GradNorm(GramRule):
    """Weights the groups so that their gradients' lengths follow their training rates.

    The paper approaches these weights by gradient steps; here they are solved for each round.
    The default only balances the lengths, and is not the published one: the paper takes
    `alpha=1.5` on NYUv2, as LibMTL does, whose weights then settle within 5% of ours.

    Args:
        alpha: How much a slow group is favoured. Zero only balances the lengths. More needs
            each group's loss, which is compared with the first one seen under that name.
    """

    formula = "Σ wᵢ gᵢ with wᵢ ∝ (Lᵢ / Lᵢ(0))^α / ‖gᵢ‖, Σ wᵢ = K"
    paper = "Chen et al. 2018, arXiv:1711.02257"
    output_scale = "sum"
    promises = ("scale_equivariant", "permutation_invariant", "sync_free_pair")

    alpha: float = 0.0

    def __post_init__(self) -> None:
        self._expect(0 <= self.alpha < math.inf, "alpha", "to be zero or more")

    @property
    def minds_scaled_losses(self) -> bool:
        return bool(self.alpha)

    def begin(self, round: Round) -> None:
        if self.alpha:
            for name, loss in zip(round.names, self._losses(round)):
                if _key(name) not in self.state and 0 < loss < math.inf:
                    round.remember(_key(name), loss)

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        weights = squared_norms(gram).rsqrt()
        if self.alpha:
            named = zip(groups.round.names, self._losses(groups.round))
            rates = groups.lookup({name: self._rate(name, loss) for name, loss in named})
            weights = weights * (rates / rates.amax(-1, True)).nan_to_num(1.0) ** self.alpha
        return weights * (groups.count / weights.sum(-1, keepdim=True))

    def _losses(self, round: Round) -> list[float]:
        return round.loss_values(f"gradnorm(alpha={self.alpha})")

    def _rate(self, name: object, loss: float) -> float:
        first = self.state.get(_key(name))
        return loss / first if first else 1.0


def _key(name: object) -> str:
    return f"first loss of {name!r}"
