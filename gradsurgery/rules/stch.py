"""Smooth Tchebycheff scalarisation."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradsurgery.rules.base import LossRule, Promise
from gradsurgery.rules.groups import PerGroup, Round, checked_per_group, softmax
from gradsurgery.rules.registry import register_rule


@register_rule("stch")
@dataclass
class STCH(LossRule):
    """Descends a smooth maximum of the losses, and so favours the worst-off group.

    The default is the paper's formula, and suits losses in like units. The authors' multi-task
    code normalises them: for n steps an epoch, it is `warmup=4 * n, window=n`.

    Args:
        mu: The smoothing. Near zero gives the largest loss alone, and large values their mean.
        preference: The factors λ, by name or in order, scaled to sum to one. Equal by default.
        ideal: Each loss's best value z, by name or in order. Zero by default.
        window: If positive, a loss L is replaced by log(L / A), A being its average over this many
            rounds, and the result is K μ log Σ exp(log(Lᵢ / Aᵢ) / μ). Until a group's average is
            known, its log L is added instead. A loss of zero gets no weight.
        warmup: How many rounds pass before that average is begun.
    """

    formula = "∇ μ log Σ exp(λᵢ (Lᵢ − zᵢ) / μ)"
    paper = "Lin et al. 2024, arXiv:2402.19078"
    promises = ("scale_equivariant", "permutation_invariant")
    minds_scaled_losses = True

    mu: float = 1.0
    preference: PerGroup | None = None
    ideal: PerGroup | None = None
    window: int = 0
    warmup: int = 0

    def __post_init__(self) -> None:
        self._expect(0 < self.mu < math.inf, "mu", "to be positive")
        for option in ("window", "warmup"):
            rounds = getattr(self, option)
            self._expect(isinstance(rounds, int) and rounds >= 0, option, "to be a whole number")
        self._expect(bool(self.window or not self.warmup), "window", "to be given with warmup")
        for option in ("preference", "ideal") if self.window else ():
            self._expect(getattr(self, option) is None, option, "not to be given with window")
        if self.preference is not None:
            self.preference = checked_per_group(self.preference, "preference", positive=True)
        if self.ideal is not None:
            self.ideal = checked_per_group(self.ideal, "ideal", positive=False)

    def waived(self) -> tuple[Promise, ...]:
        return () if self.preference is None and self.ideal is None else ("permutation_invariant",)

    def begin(self, round: Round) -> None:
        if not self.window:
            return
        for name, loss in zip(round.names, round.loss_values(self.name)):
            count = self.state.get(f"count of {name!r}", 0)
            if loss and count < self.warmup + self.window:
                round.remember(f"count of {name!r}", count + 1)
                share = 1 / self.window if count >= self.warmup else 0.0
                round.remember(_key(name), self.state.get(_key(name), 0.0) + share * loss)

    def loss_weights(self, round: Round) -> list[float]:
        if self.window:
            return self._normalised_weights(round)
        losses = round.loss_values(self.name, signed=True)
        wanted = [1.0] * len(losses) if self.preference is None else round.in_order(self.preference)
        ideal = [0.0] * len(losses) if self.ideal is None else round.in_order(self.ideal)
        factors = [each / sum(wanted) for each in wanted]
        gaps = [factor * (loss - best) for factor, loss, best in zip(factors, losses, ideal)]
        shares = softmax([gap / self.mu for gap in gaps])
        return [factor * share for factor, share in zip(factors, shares)]

    def _normalised_weights(self, round: Round) -> list[float]:
        losses = dict(zip(round.names, round.loss_values(self.name)))
        logs = {
            name: (math.log(loss) - math.log(self.state[_key(name)])) / self.mu
            for name, loss in losses.items()
            if loss and self.state.get(f"count of {name!r}", 0) >= self.warmup + self.window
        }
        shares = softmax(list(logs.values())) if logs else []
        factors = {name: len(logs) * share for name, share in zip(logs, shares)}
        return [factors.get(name, 1.0) / loss if loss else 0.0 for name, loss in losses.items()]


def _key(name: object) -> str:
    return f"average of {name!r}"
