"""Independent component alignment."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsurgery.rules._solvers.geometry import (
    RESOLUTION,
    norms_and_cosines,
    spectrum,
    squared_norms,
    times,
)
from gradsurgery.rules.base import PreferenceRule
from gradsurgery.rules.groups import Groups
from gradsurgery.rules.registry import register_rule


@register_rule("aligned_mtl")
@dataclass
class AlignedMTL(PreferenceRule):
    """Averages the nearest orthogonal set of gradients, scaled to the least singular value.

    Dependence is judged from the angles alone, so a short gradient is never mistaken for none.
    The authors' code, and LibMTL's, is `times_k=True`.

    Args:
        preference: Weights for that average, by name or in order.
        times_k: Multiplies the result by the number of groups.
    """

    formula = "the mean row of σ_min (J Jᵀ)^(−1/2) J"
    paper = "Senushkin et al. 2023, arXiv:2305.19000"
    cost = "closed form for two groups, else two decompositions"
    output_scale = "mean"
    promises = ("scale_equivariant", "permutation_invariant", "sync_free_pair")

    times_k: bool = False

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        shares = groups.shares(self.preference)
        if self.times_k:
            shares = shares * groups.count
        if groups.count == 2:
            return _for_pair(gram, shares)
        norms, cosines = norms_and_cosines(gram)
        values, vectors = spectrum(cosines)
        # The Gram matrix's own eigenvalues would lose a short gradient; a factor of it does
        # not, provided that the decomposition meets the longest gradients first.
        factor = norms.unsqueeze(-1) * vectors * values.sqrt().unsqueeze(-2)
        order = norms.argsort(-1, descending=True)
        by_length = factor.gather(1, order.unsqueeze(-1).expand_as(factor))
        _, singular, rows = torch.linalg.svd(by_length.mT.cpu())
        singular, rows = singular.to(gram.device), rows.to(gram.device)
        kept = values.flip(-1) > 0
        least = torch.where(kept, singular, math.inf).amin(-1, keepdim=True)
        gains = torch.where(kept, least / singular, 0.0)
        along = times(rows, shares.expand_as(order).gather(1, order))
        return torch.empty_like(norms).scatter_(1, order, times(rows.mT, gains * along))


def _for_pair(gram: Tensor, shares: Tensor) -> Tensor:
    """A 2 x 2 matrix's inverse root follows from its trace, here one, and its determinant."""
    gram = gram / squared_norms(gram).sum(-1)[:, None, None]
    squares, inner = squared_norms(gram), gram[:, 0, 1:]
    product = squares.prod(-1, keepdim=True)
    determinant = product - inner * inner
    root = determinant.sqrt()
    largest = 0.5 + torch.hypot(squares[:, :1] - 0.5, inner)
    weights = (squares.flip(-1) + root) * shares - inner * shares.flip(-1)
    weights = weights * (largest * (1 + 2 * root)).rsqrt()
    # Parallel gradients have one singular value, which leaves their mean as it is.
    return torch.where(determinant > 4 * RESOLUTION * product, weights, shares)
