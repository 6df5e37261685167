"""Fast adaptive multitask optimization."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Mapping

import torch

from gradsurgery.rules.base import LossRule, Promise
from gradsurgery.rules.groups import PerGroup, Round, checked_per_group, softmax
from gradsurgery.rules.registry import register_rule


@register_rule("famo")
@dataclass
class FAMO(LossRule):
    """Learns weights under which all losses fall at the same relative rate.

    A step's progress is measured on the next round's losses, which costs no forward pass. The
    authors' code evaluates the same batch again, which is `opt.rule.update(losses)` after each
    step, and clips the trunk's gradient to length one. A loss at its bound gets no weight.

    Args:
        lr: The learning rate of the logits' own Adam.
        gamma: The logits' weight decay.
        min_losses: Each loss's lower bound, by name or in order. Zero by default.
    """

    formula = "∇ Σ wᵢ Lᵢ with wᵢ ∝ softmax(ξ)ᵢ / Lᵢ, Σ wᵢ = 1, and ξ learnt"
    paper = "Liu et al. 2023, arXiv:2306.03792"
    output_scale = "mean"
    promises = ("scale_equivariant", "permutation_invariant")
    minds_scaled_losses = True

    lr: float = 0.025
    gamma: float = 0.01
    min_losses: PerGroup | None = None

    def __post_init__(self) -> None:
        self._expect(0 <= self.lr < math.inf, "lr", "to be zero or more")
        self._expect(0 <= self.gamma < math.inf, "gamma", "to be zero or more")
        if self.min_losses is not None:
            self.min_losses = checked_per_group(self.min_losses, "min_losses", positive=False)

    def waived(self) -> tuple[Promise, ...]:
        return () if self.min_losses is None else ("permutation_invariant",)

    def update(self, losses: Any) -> None:
        """Learn from the last round's losses, evaluated again after the step.

        Give them under the same names, without a loss scale, and averaged over any ranks.
        """
        named = dict(losses if isinstance(losses, Mapping) else enumerate(losses))
        round = Round(list(named), named)
        with torch.no_grad():
            self._learn(round)
        if all(map(math.isfinite, round.staged.values())):
            self.state.update(round.staged)

    def begin(self, round: Round) -> None:
        self._learn(round)
        for name, loss in zip(round.names, self._excesses(round)):
            round.remember(f"last loss of {name!r}", loss)

    def loss_weights(self, round: Round) -> list[float]:
        shares = softmax([self._latest(round, f"logit of {name!r}", 0) for name in round.names])
        losses = self._excesses(round)
        weights = [share / loss if loss else 0.0 for share, loss in zip(shares, losses)]
        total = sum(weights) or 1.0
        return [weight / total for weight in weights]

    def _excesses(self, round: Round) -> list[float]:
        if self.min_losses is None:
            return round.loss_values(self.name)
        losses, bounds = round.loss_values(self.name, signed=True), round.in_order(self.min_losses)
        if any(loss < bound for loss, bound in zip(losses, bounds)):
            raise ValueError(f"famo needs losses of at least {bounds}, found {losses}.")
        return [loss - bound for loss, bound in zip(losses, bounds)]

    def _learn(self, round: Round) -> None:
        progress = {
            f"logit of {name!r}": math.log(self.state[f"last loss of {name!r}"]) - math.log(loss)
            for name, loss in zip(round.names, self._excesses(round))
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
