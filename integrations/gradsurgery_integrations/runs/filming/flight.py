"""A smooth flight along a route of views."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation, Slerp

from gradsurgery_integrations.cameras.geometry.arrays import Floats
from gradsurgery_integrations.runs.surroundings import centred_view
from gradsurgery_integrations.scenes import View

_ROUNDING = 0.03  # of the flight: how widely its corners are rounded


def fly(route: Sequence[View], frames: int, size: tuple[int, int], depth: float) -> list[View]:
    """`frames` views from the route's first to its last, in which the picture moves evenly.

    `depth` is how far a view sees if it does not say.
    """
    route = [*route, *route] if len(route) == 1 else route
    poses = np.array([view.camera_to_world for view in route])
    positions, rotations = poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3])
    depths = np.array([view.depth or depth for view in route])
    moves = np.linalg.norm(np.diff(positions, axis=0), axis=1) / np.sqrt(depths[1:] * depths[:-1])
    turns = (rotations[:-1].inv() * rotations[1:]).magnitude()
    arrivals = np.r_[0, np.cumsum(np.hypot(moves, turns) + 1e-9)]
    times = np.linspace(0, arrivals[-1], frames)

    def along(values: Floats) -> Floats:
        return _rounded(make_interp_spline(arrivals, values, k=1)(times))

    quaternions = Slerp(arrivals, rotations)(times).as_quat()
    flips = np.sign((quaternions[1:] * quaternions[:-1]).sum(axis=1) + 1e-12)  # q is -q
    quaternions[1:] *= np.cumprod(flips)[:, None]
    flown = np.tile(np.eye(4), (frames, 1, 1))
    flown[:, :3, :3] = Rotation.from_quat(_rounded(quaternions)).as_matrix()
    flown[:, :3, 3] = along(positions)
    width, height = size
    # The longer lens, so that no frame shows more than its photos did.
    focals = [
        max(
            width * view.intrinsics[0, 0] / view.width, height * view.intrinsics[1, 1] / view.height
        )
        for view in route
    ]
    zooms = along(np.array(focals)).tolist()
    return [centred_view(*frame, width, height) for frame in zip(flown, zooms, strict=True)]


def _rounded(values: Floats) -> Floats:
    return np.asarray(gaussian_filter1d(values, _ROUNDING * len(values), axis=0, mode="nearest"))
