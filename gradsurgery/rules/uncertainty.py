"""Uncertainty weighting."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradsurgery.rules.base import LossRule
from gradsurgery.rules.groups import Round
from gradsurgery.rules.registry import register_rule


@register_rule("uncertainty")
@dataclass
class Uncertainty(LossRule):
    """Weights each loss by the inverse of a learnt variance, which settles at that loss's size.

    The log variances start at zero and are trained here, by an Adam of their own.

    Args:
        lr: That Adam's learning rate.
    """

    formula = "∇ Σ (Lᵢ exp(−sᵢ) + sᵢ) / 2, with sᵢ learnt"
    paper = "Kendall et al. 2018, arXiv:1705.07115"
    promises = ("scale_equivariant", "permutation_invariant")
    weighs_ahead = True

    lr: float = 0.025

    def __post_init__(self) -> None:
        self._expect(0 <= self.lr < math.inf, "lr", "to be zero or more")

    @property
    def minds_scaled_losses(self) -> bool:
        return True

    def begin(self, round: Round) -> None:
        losses = round.loss_values(self.name)
        for name, loss, weight in zip(round.names, losses, self.loss_weights(round)):
            # A loss of zero would drive its weight up for ever.
            if loss:
                self._adam_step(round, _key(name), 0.5 - weight * loss, self.lr)

    def loss_weights(self, round: Round) -> list[float]:
        return [math.exp(-self.state.get(_key(name), 0.0)) / 2 for name in round.names]


def _key(name: object) -> str:
    return f"log variance of {name!r}"
