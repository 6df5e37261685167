"""Pixel-GS (Zhang et al., 2024, arXiv 2403.15530): 3DGS with other densification statistics."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradsurgery_integrations.raster import pixel_counts
from gradsurgery_integrations.training.backbones.capped_strategy import CappedStrategy
from gradsurgery_integrations.training.backbones.vanilla import Vanilla

_FULL_GRADIENT_DEPTH = 0.37  # the paper's gamma_depth, in scene extents


class PixelStrategy(CappedStrategy):
    """Densification by a Gaussian's mean gradient over the pixels it coloured, not over views.

    Views that only graze a large Gaussian then no longer keep it from splitting. Gradients near
    the camera are scaled down, since floaters would grow there.
    """

    def view_statistics(self, info: dict[str, Any]) -> tuple[Tensor, Tensor]:
        norms, seen = super().view_statistics(info)
        pixels = pixel_counts(info)[0]
        damping = (info["depths"].detach()[0] / _FULL_GRADIENT_DEPTH).square_().clamp_max_(1)
        # gsplat leaves the depths of culled Gaussians uninitialised.
        return torch.where(seen, norms * pixels * damping, 0.0), pixels


class Pixel(Vanilla):
    """Pixel-GS (Zhang et al., 2024, arXiv 2403.15530): 3DGS with another densification statistic.

    A Gaussian grows when Σ pixels · damping · gradient norm / Σ pixels, over views, exceeds 0.0002.
    `pixels` counts those that it contributed to, and damping = min(1, (depth / (0.37 · extent))²).
    Parameter gradients are not changed. On CUDA, counting pixels needs Triton.
    """

    strategy_class = PixelStrategy
