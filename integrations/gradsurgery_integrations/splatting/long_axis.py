"""Densification that cuts a Gaussian in two across its longest axis."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

_SHIFT = 0.7  # of the longest axis' standard deviation


def long_axis_halves(quats: Tensor, log_scales: Tensor) -> tuple[Tensor, Tensor]:
    """The offset of each Gaussian's two halves, one to either side, and their log scales.

    Together the halves keep the Gaussian's mean and covariance, so the image changes little.
    3DGS instead draws two random positions, or clones in place. `quats` are w, x, y, z.
    """
    longest = one_hot(log_scales.argmax(dim=1), 3).to(log_scales)
    local = _SHIFT * longest * log_scales.exp()
    w, axis = normalize(quats).split([1, 3], dim=1)
    turned = 2 * axis.cross(local, dim=1)
    offsets = local + w * turned + axis.cross(turned, dim=1)
    return offsets, log_scales + longest * math.log(1 - _SHIFT**2) / 2


@torch.no_grad()
def split_long_axis(
    params: Any, optimizers: Any, state: dict[str, Any], mask: Tensor, **options: Any
) -> None:
    """Replace the masked Gaussians by their halves. Arguments are as for gsplat's `duplicate`."""
    from gsplat.strategy.ops import duplicate

    offsets, log_scales = long_axis_halves(params["quats"][mask], params["scales"][mask])
    params["scales"][mask] = log_scales
    duplicate(params, optimizers, state, mask, **options)
    parents = mask.nonzero()[:, 0]
    params["means"][parents] += offsets
    params["means"][len(mask) :] -= offsets
    for name in params.keys() & optimizers.keys():  # both halves start afresh, as in 3DGS
        moments = optimizers[name].state.get(params[name], {})
        for key in moments.keys() - {"step"}:
            moments[key][parents] = 0
