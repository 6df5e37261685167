"""Cameras as the rasterizer takes them, in a frame where the cameras fill the unit ball."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree
from torch import Tensor

from gradsurgery_integrations.scenes import View

Array = NDArray[np.float64]
_NEAR_PLANE = 0.01
_STRAY_GAP = 2.0
_SMALLEST_REGIME = 3
_WILD = 20  # times the reach of the other cameras
_NEIGHBOUR = 8  # the nearest few points may be floaters, and the nearest few cameras one rig
_MEASURED_POINTS = 200_000


@dataclass(frozen=True)
class Frame:
    """A shift and a scale, so that training is the same in any units and far from the origin."""

    centre: Array
    radius: float

    @classmethod
    def around(cls, poses: Array, points: Array, *, keep_strays: bool = False) -> Frame:
        """3DGS's scene extent: 1.1 times the largest distance from the cameras' mean.

        Misregistered cameras would set every step size, so those that stand apart do not count.
        `keep_strays` leaves out only the wildest, as the first release did.
        """
        positions = poses[:, :3, 3]
        offsets = positions - np.median(positions, axis=0)
        spread = np.linalg.norm(offsets, axis=1)
        is_stray = (
            spread > 50 * np.quantile(spread, 0.9) if keep_strays else _is_stray(poses, offsets)
        )
        positions = positions[~is_stray]
        centre = positions.mean(axis=0)
        radius = 1.1 * float(np.linalg.norm(positions - centre, axis=1).max())
        if len(points):  # cameras that barely move say nothing of the scene's size
            radius = max(radius, 0.1 * float(np.median(np.linalg.norm(points - centre, axis=1))))
        return cls(centre, radius or 1.0)

    def from_world(self, points: Array) -> Array:
        return (points - self.centre) / self.radius

    def to_world(self, points: Array) -> Array:
        return points * self.radius + self.centre


def _is_stray(poses: Array, offsets: Array) -> NDArray[np.bool_]:
    """The cameras beyond a wide gap, if at most a tenth are, but for a regime of far views.

    That is three or more at a like distance which look towards the rest.
    """
    distances = np.linalg.norm(offsets, axis=1)
    few = math.ceil(len(distances) / 10) if len(distances) > 4 else 0
    farthest = np.sort(distances)[-few - 1 :]
    gaps = np.flatnonzero(farthest[1:] > _STRAY_GAP * farthest[:-1])
    reach = farthest[gaps[0] if len(gaps) and farthest[0] > 0 else -1]
    looks_in = (distances > reach) & ((offsets * poses[:, :3, 2]).sum(axis=1) < -0.5 * distances)
    if looks_in.sum() >= _SMALLEST_REGIME:
        limit = min(_STRAY_GAP * np.median(distances[looks_in]), _WILD * reach)
        if (looks_in & (distances <= limit)).sum() >= _SMALLEST_REGIME:
            reach = limit
    return np.asarray(distances > reach)


def clearances(positions: Array, points: Array) -> Array:
    """How far each camera is from the nearest surface, roughly.

    Without points, the spacing of the cameras stands in: people take photos closer together the
    nearer they are to their subject.
    """
    share = 1.0
    if len(points) <= _NEIGHBOUR:
        points, share = np.unique(positions, axis=0), 0.5
    if len(points) <= _NEIGHBOUR:
        return np.full(len(positions), np.inf)
    tree = KDTree(points[:: len(points) // _MEASURED_POINTS + 1])
    return np.asarray(share * tree.query(positions, [_NEIGHBOUR])[0][:, 0])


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
    def of(
        cls, view: View, frame: Frame, device: torch.device, clearance: float = math.inf
    ) -> Camera:
        pose = view.camera_to_world.copy()
        pose[:3, 3] = frame.from_world(pose[:3, 3])
        # Gaussians beside a camera's plane smear over its whole image, so cull as 3DGS does: its
        # 0.2 is about 4% of a COLMAP scene. But a street camera in a large scene sees nearer.
        if view.depth:
            near = 0.04 * min(view.depth / frame.radius, 1.0)
        else:
            near = min(_NEAR_PLANE, 0.2 * clearance / frame.radius) or _NEAR_PLANE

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

    def moved(self, position: Tensor) -> Camera:
        """This camera, looking the same way from `position`."""
        world_to_camera = self.world_to_camera.clone()
        world_to_camera[0, :3, 3] = -world_to_camera[0, :3, :3] @ position
        return replace(self, world_to_camera=world_to_camera, position=position)

    def zoomed(self, factor: float, x: float, y: float) -> Camera:
        """As many pixels on a part of the view, from its top left (0, 0) to bottom right (1, 1)."""
        intrinsics = self.intrinsics.clone()
        intrinsics[0, :2] *= factor
        intrinsics[0, 0, 2] -= x * (factor - 1) * self.width
        intrinsics[0, 1, 2] -= y * (factor - 1) * self.height
        return replace(self, intrinsics=intrinsics)
