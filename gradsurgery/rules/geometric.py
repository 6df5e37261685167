"""The geometric loss strategy."""

from __future__ import annotations

import math

from gradsurgery.rules.base import LossRule
from gradsurgery.rules.groups import Round
from gradsurgery.rules.registry import register_rule


@register_rule("geometric")
class Geometric(LossRule):
    """Descends the geometric mean of the losses, whatever their units.

    It is LibMTL's GLS. A loss of zero, which would stop all the others, is left out.
    """

    formula = "∇ (Π Lᵢ)^(1/K)"
    paper = "Chennupati et al. 2019, arXiv:1904.08492"
    output_scale = "mean"
    promises = ("scale_equivariant", "permutation_invariant")

    def loss_weights(self, round: Round) -> list[float]:
        losses = round.loss_values(self.name)
        logs = [math.log(loss) for loss in losses if loss]
        mean = math.exp(sum(logs) / max(len(logs), 1))
        return [mean / len(logs) / loss if loss else 0.0 for loss in losses]
