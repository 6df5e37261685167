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
    """Weights each loss by the inverse of a learnt variance. That settles at the loss's size.

    The log variances are trained here, by an Adam of their own; published code gives them to the
    model's. With `lr` set to that one's, Gal's example is twice the default, and LibMTL's UW is
    `initial=-0.5`. Nothing is learnt from a loss of zero.

    Args:
        lr: That Adam's learning rate.
        initial: Where the log variances start.
    """

    formula = "∇ Σ (Lᵢ exp(−sᵢ) + sᵢ) / 2, with sᵢ learnt"
    paper = "Kendall et al. 2018, arXiv:1705.07115"
    promises = ("scale_equivariant", "permutation_invariant")
    minds_scaled_losses = True
    weighs_ahead = True

    lr: float = 0.025
    initial: float = 0.0

    def __post_init__(self) -> None:
        self._expect(0 <= self.lr < math.inf, "lr", "to be zero or more")
        self._expect(abs(self.initial) <= 80, "initial", "to be from -80 to 80")

    def begin(self, round: Round) -> None:
        losses = round.loss_values(self.name)
        for name, loss, weight in zip(round.names, losses, self.loss_weights(round)):
            # A loss of zero would drive its weight up for ever.
            if loss:
                self._adam_step(round, _key(name), 0.5 - weight * loss, self.lr)

    def loss_weights(self, round: Round) -> list[float]:
        moved = [self.state.get(_key(name), 0.0) for name in round.names]
        return [math.exp(-self.initial - each) / 2 for each in moved]


def _key(name: object) -> str:
    return f"log variance of {name!r}"
