"""A limit on how large a Gaussian may look from the places where photos were taken.

Renderers agree on small Gaussians. One that fills a view, reaches around a camera or lies before
its near plane is smeared by some and culled by others: a model with those scores only at home.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradsurgery_integrations.training.backbones.camera import Camera

_WIDEST = 0.17  # radians. Wider ones outgrow the largest splat that PlayCanvas draws.
_AHEAD, _RADIUS = 0.5, 0.6  # of the empty ball before a camera, in near-plane distances
_PAIRS_AT_ONCE = 2**22
_GPU_PAIRS_AT_ONCE = 2**26
_SMALLEST = 1e-6


class SizeLimit:
    """The largest log scale at each place: a share of its distance from the cameras' lenses."""

    def __init__(self, cameras: Sequence[Camera]) -> None:
        positions = torch.stack([camera.position for camera in cameras])
        forward = torch.stack([camera.world_to_camera[0, 2, :3] for camera in cameras])
        near = positions.new_tensor([camera.near_plane for camera in cameras])
        self._centres, self._radii = positions + _AHEAD * near[:, None] * forward, _RADIUS * near

    @torch.no_grad()
    def at(self, means: Tensor) -> Tensor:
        """N x 1 limits."""
        pairs = _GPU_PAIRS_AT_ONCE if means.is_cuda else _PAIRS_AT_ONCE
        distances = [
            torch.cdist(part, self._centres).sub_(self._radii).amin(dim=1, keepdim=True)
            for part in means.split(pairs // len(self._radii))
        ]
        return (_WIDEST * torch.cat(distances)).clamp_min(_SMALLEST).log()
