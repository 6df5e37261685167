"""Shortest vectors in a convex hull, and projections on the dual cone."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from gradsurgery.solvers.active_set import Program, minimise
from gradsurgery.solvers.geometry import host_norms_and_cosines


def segment_weights(unnormalised: Tensor) -> Tensor:
    """The point between two gradients nearest to the given mix; the middle if they coincide."""
    weights = unnormalised.clamp(min=0)
    return weights.div_(torch.add(*weights.split_with_sizes((1, 1), 1))).nan_to_num_(0.5)


def least_norm_in_hull(gram: Tensor) -> Tensor:
    """Convex weights (units, K) of the shortest mix of the gradients."""
    norms, cosines = host_norms_and_cosines(gram)
    normal = norms.min(-1, keepdims=True) / norms
    weights = minimise(Program.build(cosines, np.zeros_like(norms), normal)) * normal
    return torch.from_numpy(weights).to(gram.device)


def project_on_dual_cone(gram: Tensor, mixes: Tensor) -> Tensor:
    """Project M mixes of the gradients, given as non-negative weights (units or 1, M, K)."""
    norms, cosines = host_norms_and_cosines(gram)
    offsets = mixes.cpu().numpy() * norms[:, None]
    # A slice of the mixes at a time: all at once would take K times the Gram matrices' memory.
    stride = max(1, 2**20 // cosines.size)
    for start in range(0, offsets.shape[1], stride):
        some = offsets[:, start : start + stride]
        program = Program.build(cosines.repeat(some.shape[1], 0), some.reshape(-1, some.shape[2]))
        some += minimise(program).reshape(some.shape)
    return torch.from_numpy(offsets / norms[:, None]).to(gram.device)
