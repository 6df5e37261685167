"""The checked geometry of a capture."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradsurgery_integrations.cameras.geometry.adapters import points_of, poses_of
from gradsurgery_integrations.cameras.geometry.arrays import Floats, Ints, Mask, as_floats, unit


@dataclass(frozen=True)
class CaptureGeometry:
    """Cameras and what they see, centred on the median camera, in the user's units."""

    positions: Floats
    axes: Floats | None  # (N, 3, 3): each camera's right, down and forward directions as rows
    depths: Floats | None = None  # NaN where unknown
    points: Floats | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def subset(self, chosen: Ints | Mask) -> CaptureGeometry:
        axes = None if self.axes is None else self.axes[chosen]
        depths = None if self.depths is None else self.depths[chosen]
        return CaptureGeometry(self.positions[chosen], axes, depths, self.points)


def read_capture(cameras: Any, depths: Any = None, points: Any = None) -> CaptureGeometry:
    """Check what a user passed, and put it in one form."""
    poses = poses_of(cameras)
    if poses.size and poses.shape[1:] not in ((4, 4), (3, 4), (3,)):
        raise ValueError(
            "expected (N, 4, 4) or (N, 3, 4) camera-to-world matrices or (N, 3) positions, "
            f"found shape {poses.shape}"
        )
    require_two_cameras(len(poses))
    poses = poses[:, :3]
    broken = np.flatnonzero(~np.isfinite(poses).reshape(len(poses), -1).all(axis=1))
    if len(broken):
        raise ValueError(
            f"poses must be finite, but {len(broken)} hold NaN or infinity, "
            f"the first at index {broken[0]}"
        )
    positions = poses if poses.ndim == 2 else poses[:, :, 3]
    centre = np.median(positions, axis=0)
    cloud = _read_points(points_of(cameras) if points is None else points)
    return CaptureGeometry(
        positions - centre,
        None if poses.ndim == 2 else _read_axes(poses[:, :, :3]),
        _read_depths(depths, len(poses)),
        None if cloud is None else cloud - centre,
    )


def require_two_cameras(count: int) -> None:
    if count < 2:
        raise ValueError(f"at least two cameras are needed, found {count}")


def _read_axes(rotations: Floats) -> Floats | None:
    if (rotations == np.eye(3)).all() or not rotations.any():
        return None  # placeholders around positions, which say nothing of where cameras look
    return unit(rotations.swapaxes(1, 2))


def _read_depths(depths: Any, count: int) -> Floats | None:
    if depths is None:
        return None
    values = as_floats(depths, "depths")
    if values.shape != (count,):
        raise ValueError(f"expected one depth for each of {count} cameras, found {values.shape}")
    known = np.isfinite(values) & (values > 0)
    if (values < 0).sum() > known.sum():
        raise ValueError("depths must be positive distances in front of the camera")
    return np.where(known, values, np.nan) if known.any() else None


def _read_points(points: Any) -> Floats | None:
    if points is None:
        return None
    cloud = as_floats(points, "points")
    if cloud.size == 0:
        return None
    if cloud.shape[1:] != (3,):
        raise ValueError(f"expected (P, 3) points, found shape {cloud.shape}")
    cloud = cloud[np.isfinite(cloud).all(axis=1)]
    return cloud if len(cloud) else None
