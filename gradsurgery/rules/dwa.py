"""Dynamic weight averaging."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradsurgery.rules.base import LossRule
from gradsurgery.rules.groups import Round, softmax
from gradsurgery.rules.registry import register_rule


@register_rule("dwa")
@dataclass
class DWA(LossRule):
    """Favours the losses that fell least from one window of rounds to the next.

    The authors' code is `window=` the steps of an epoch.

    Args:
        temperature: Higher values bring the weights nearer to one.
        window: How many rounds a loss is averaged over.
    """

    formula = "∇ Σ wᵢ Lᵢ with w = K softmax(r / T), rᵢ the ratio of Lᵢ's last two averages"
    paper = "Liu et al. 2019, arXiv:1803.10704"
    output_scale = "sum"
    promises = ("scale_equivariant", "permutation_invariant")
    minds_scaled_losses = True
    weighs_ahead = True

    temperature: float = 2.0
    window: int = 25

    def __post_init__(self) -> None:
        self._expect(0 < self.temperature < math.inf, "temperature", "to be positive")
        self._expect(isinstance(self.window, int) and self.window > 0, "window", "to be 1 or more")

    def begin(self, round: Round) -> None:
        for name, loss in zip(round.names, round.loss_values(self.name)):
            count = self.state.get(f"count of {name!r}", 0) + 1
            total = self.state.get(f"total of {name!r}", 0.0) + loss
            if count >= self.window:
                before = self.state.get(f"average of {name!r}")
                round.remember(f"ratio of {name!r}", total / count / before if before else 1.0)
                round.remember(f"average of {name!r}", total / count)
                count, total = 0, 0.0
            round.remember(f"count of {name!r}", count)
            round.remember(f"total of {name!r}", total)

    def loss_weights(self, round: Round) -> list[float]:
        ratios = [self.state.get(f"ratio of {name!r}", 1.0) for name in round.names]
        shares = softmax([ratio / self.temperature for ratio in ratios])
        return [len(shares) * share for share in shares]
