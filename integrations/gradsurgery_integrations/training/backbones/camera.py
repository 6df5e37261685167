"""Cameras as the rasterizer takes them, in a frame where the cameras fill the unit ball."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from gradsurgery_integrations.scenes import View

Array = NDArray[np.float64]
_NEAR_PLANE = 0.01


@dataclass(frozen=True)
class Frame:
    """A shift and a scale, so that training is the same in any units and far from the origin."""

    centre: Array
    radius: float

    @classmethod
    def around(cls, positions: Array, points: Array) -> Frame:
        """3DGS's scene extent: 1.1 times the largest distance from the cameras' mean."""
        spread = np.linalg.norm(positions - np.median(positions, axis=0), axis=1)
        # One misregistered camera would otherwise set every step size.
        positions = positions[spread <= 50 * np.quantile(spread, 0.9)]
        centre = positions.mean(axis=0)
        radius = 1.1 * float(np.linalg.norm(positions - centre, axis=1).max())
        if len(points):  # cameras that barely move say nothing of the scene's size
            radius = max(radius, 0.1 * float(np.median(np.linalg.norm(points - centre, axis=1))))
        return cls(centre, radius or 1.0)

    def from_world(self, points: Array) -> Array:
        return (points - self.centre) / self.radius

    def to_world(self, points: Array) -> Array:
        return points * self.radius + self.centre


@dataclass(frozen=True)
class Camera:
    """One view in the training frame, on the training device."""

    world_to_camera: Tensor  # (1, 4, 4)
    intrinsics: Tensor  # (1, 3, 3)
    position: Tensor  # (3,)
    width: int
    height: int
    near_plane: float

    @classmethod
    def of(cls, view: View, frame: Frame, device: torch.device) -> Camera:
        pose = view.camera_to_world.copy()
        pose[:3, 3] = frame.from_world(pose[:3, 3])
        # Gaussians beside a camera's plane smear over its whole image, so cull as 3DGS does: its
        # 0.2 is about 4% of a COLMAP scene. But a street camera in a large scene sees nearer.
        near = 0.04 * min(view.depth / frame.radius, 1.0) if view.depth else _NEAR_PLANE

        def tensor(array: ArrayLike) -> Tensor:
            return torch.tensor(array, dtype=torch.float32, device=device)

        return cls(
            tensor(np.linalg.inv(pose)[None]),
            tensor(view.intrinsics[None]),
            tensor(pose[:3, 3]),
            view.width,
            view.height,
            near,
        )

    def zoomed(self, factor: float, x: float, y: float) -> Camera:
        """As many pixels on a part of the view, from its top left (0, 0) to bottom right (1, 1)."""
        intrinsics = self.intrinsics.clone()
        intrinsics[0, :2] *= factor
        intrinsics[0, 0, 2] -= x * (factor - 1) * self.width
        intrinsics[0, 1, 2] -= y * (factor - 1) * self.height
        return replace(self, intrinsics=intrinsics)
