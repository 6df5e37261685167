"""Fast adaptive multitask optimization."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Mapping

from gradsurgery.rules.base import LossRule
from gradsurgery.rules.groups import Round, softmax
from gradsurgery.rules.registry import register_rule


@register_rule("famo")
@dataclass
class FAMO(LossRule):
    """Learns weights under which all losses fall at the same relative rate.

    A step's progress is measured on the next round's losses, which costs no forward pass. The
    authors evaluate the same batch again: to do so, call `update` after each step. A loss of zero
    gets no weight.

    Args:
        lr: The learning rate of the logits' own Adam.
        gamma: The logits' weight decay.
    """

    formula = "∇ Σ wᵢ Lᵢ with wᵢ ∝ softmax(ξ)ᵢ / Lᵢ, Σ wᵢ = 1, and ξ learnt"
    paper = "Liu et al. 2023, arXiv:2306.03792"
    output_scale = "mean"
    promises = ("scale_equivariant", "permutation_invariant")

    lr: float = 0.025
    gamma: float = 0.01

    def __post_init__(self) -> None:
        self._expect(0 <= self.lr < math.inf, "lr", "to be zero or more")
        self._expect(0 <= self.gamma < math.inf, "gamma", "to be zero or more")

    @property
    def minds_scaled_losses(self) -> bool:
        return True

    def update(self, losses: Any) -> None:
        """Learn from the last round's losses, evaluated again after the step and given alike."""
        named = dict(losses if isinstance(losses, Mapping) else enumerate(losses))
        round = Round(list(named), named)
        self._learn(round)
        if all(map(math.isfinite, round.staged.values())):
            self.state.update(round.staged)

    def begin(self, round: Round) -> None:
        self._learn(round)
        for name, loss in zip(round.names, round.loss_values(self.name)):
            round.remember(f"last loss of {name!r}", loss)

    def loss_weights(self, round: Round) -> list[float]:
        shares = softmax([self._latest(round, f"logit of {name!r}", 0) for name in round.names])
        losses = round.loss_values(self.name)
        weights = [share / loss if loss else 0.0 for share, loss in zip(shares, losses)]
        total = sum(weights) or 1.0
        return [weight / total for weight in weights]

    def _learn(self, round: Round) -> None:
        progress = {
            f"logit of {name!r}": math.log(self.state[f"last loss of {name!r}"]) - math.log(loss)
            for name, loss in zip(round.names, round.loss_values(self.name))
            if loss and self.state.get(f"last loss of {name!r}")
        }
        # Each step's progress counts once, and only for the groups that took part in it.
        for key in self.state:
            if key.startswith("last loss of "):
                round.remember(key, 0.0)
        if progress:
            logits = [self.state.get(key, 0.0) for key in progress]
            shares = softmax(logits)
            mean = sum(share * each for share, each in zip(shares, progress.values()))
            for (key, each), share, logit in zip(progress.items(), shares, logits):
                self._adam_step(round, key, share * (each - mean) + self.gamma * logit, self.lr)
