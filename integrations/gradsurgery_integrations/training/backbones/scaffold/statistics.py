"""Statistics of each anchor and its Gaussians, gathered from the views between refinements."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsurgery_integrations.training.backbones import parts
from gradsurgery_integrations.training.backbones.camera import Camera
from gradsurgery_integrations.training.backbones.scaffold.decoding import GAUSSIANS_PER_ANCHOR

_MIN_OPACITY = 0.005
# The share of an interval's views that it takes to judge. Sums short of that carry over.
_VIEWS_TO_GROW, _VIEWS_TO_PRUNE = 0.4, 0.8


class Statistics(NamedTuple):
    """Sums over views, with one row per anchor."""

    gradients: Tensor
    gaussian_views: Tensor
    opacities: Tensor
    anchor_views: Tensor

    @classmethod
    def zeros(cls, anchors: Tensor) -> Statistics:
        count = len(anchors)
        return cls(*anchors.new_zeros(2, count, GAUSSIANS_PER_ANCHOR), *anchors.new_zeros(2, count))

    def add(self, anchors: Tensor, info: dict[str, Any]) -> None:
        self.gradients.add_(parts.screen_gradients(info).view_as(self.gradients))
        self.gaussian_views.add_(parts.drawn(info).view_as(self.gradients))
        seen = in_view(anchors, info["camera"], parts.drawn(info))
        self.opacities.add_(info["decoded"].view_as(self.gradients).sum(1) * seen)
        self.anchor_views.add_(seen)

    def take_gradients(self, interval: int) -> Tensor:
        """Each Gaussian's mean gradient, or 0 if too few views have drawn it yet."""
        ready = self.gaussian_views > _VIEWS_TO_GROW * interval
        means = torch.where(ready, self.gradients / self.gaussian_views, 0.0)
        self.gradients.masked_fill_(ready, 0)
        self.gaussian_views.masked_fill_(ready, 0)
        return means.view(-1)

    def take_transparent(self, interval: int) -> Tensor:
        """Which anchors enough views have seen to give next to no opacity."""
        ready = self.anchor_views > _VIEWS_TO_PRUNE * interval
        transparent = ready & (self.opacities < _MIN_OPACITY * self.anchor_views)
        self.opacities.masked_fill_(ready, 0)
        self.anchor_views.masked_fill_(ready, 0)
        return transparent


def in_view(anchors: Tensor, camera: Camera, drawn: Tensor) -> Tensor:
    """Which anchors are in the camera's frustum, or have a Gaussian that reaches into it."""
    projection = camera.intrinsics[0] @ camera.world_to_camera[0, :3]
    x, y, z = torch.addmm(projection[:, 3:], projection[:, :3], anchors.T)
    inside = (torch.minimum(x, y) > 0) & (torch.maximum(x / camera.width, y / camera.height) < z)
    return drawn.view(len(anchors), -1).any(1).logical_or_(inside)
