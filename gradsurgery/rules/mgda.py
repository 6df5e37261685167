"""The multiple-gradient descent algorithm."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gradsurgery.rules._solvers.active_set import least_norm_in_hull, segment_weights
from gradsurgery.rules._solvers.geometry import norms_and_cosines, squared_norms
from gradsurgery.rules.base import GramRule, Promise
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("mgda")
@dataclass
class MGDA(GramRule):
    """Takes the shortest vector in the convex hull of the gradients, exactly.

    The authors' code applies it at the features, and also weights the heads. Their sample
    configuration has `normalize="loss+"`, and their solver stops up to 4% away from ours. On
    dependent gradients, `normalize` gives one of the optimal sets of weights.

    Args:
        normalize: Divides each gradient by its norm ("l2"), its loss ("loss") or both ("loss+")
            before solving. As in the authors' code, the weights then apply to the originals,
            and the result may conflict with a group.
    """

    formula = "the shortest Σ wᵢ gᵢ with w ≥ 0, Σ wᵢ = 1"
    paper = "Sener and Koltun 2018, arXiv:1810.04650"
    cost = "closed form for two groups, else a quadratic program"
    output_scale = "mean"
    promises = ("scale_equivariant", "permutation_invariant", "non_conflicting", "sync_free_pair")

    normalize: str = "none"

    def __post_init__(self) -> None:
        choices = ("none", "l2", "loss", "loss+")
        self._expect(self.normalize in choices, "normalize", f"to be one of {choices}")

    def waived(self) -> tuple[Promise, ...]:
        return () if self.normalize == "none" else ("non_conflicting",)

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        if self.normalize in ("l2", "loss+"):
            _, gram = norms_and_cosines(gram)
        if self.normalize in ("loss", "loss+"):
            groups.round.loss_values(f"mgda(normalize={self.normalize!r})")
            losses = groups.lookup(groups.round.losses)
            # A loss of zero, or one that is not finite, gives no scale to divide by.
            losses = torch.where((losses > 0) & losses.isfinite(), losses, 1.0)
            gram = gram / (losses.unsqueeze(-1) * losses.unsqueeze(-2))
        if groups.count == 2:
            return segment_weights(squared_norms(gram).flip(-1) - gram[:, 0, 1:])
        return least_norm_in_hull(gram)
