"""What of a model to show, and where to stand it so that a viewer's first camera finds it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from gradsurgery_integrations.cameras.geometry.capture import read_capture
from gradsurgery_integrations.cameras.geometry.vertical import estimate_up
from gradsurgery_integrations.training.backbones.camera import Array
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.scene_loading import ENOUGH_POINTS

_REACH = 2.0  # times the median distance from the centre: all of an even street or square
_NEIGHBOURS = 8
_SKY_GAP = 0.02  # of the reach
_MEASURED_POINTS = 200_000
# Viewers that do not frame a file look level at the origin from a few units along +z.
_FIRST_DISTANCE, _STEEPEST_LOOK = 3.0, 0.25


@dataclass(frozen=True)
class Staging:
    """The subject of a model, and its place."""

    subject: NDArray[np.bool_]  # the Gaussians that are neither sky nor far away
    matrix: Array  # 4 x 4, from the scene's coordinates: centred, y up, the front towards +z


def place(means: Array, capture: Capture) -> Staging:
    """The placement of Gaussians at `means`, in the scene's coordinates."""
    up, poses = up_direction(capture), capture.scene.poses[capture.train]
    # Misregistered cameras lie outside the training frame.
    poses = poses[np.linalg.norm(capture.frame.from_world(poses[:, :3, 3]), axis=1) <= 1]
    centre = np.median(means, axis=0)
    for _ in range(2):  # the median leans towards the most detailed corner
        distances = np.linalg.norm(means - centre, axis=1)
        spans = np.linalg.norm(np.cross(poses[:, :3, 3] - centre, up), axis=1)
        reach = max(_REACH * np.median(distances), spans.max())
        subject = distances <= reach
        centre = np.quantile(means[subject], [0.1, 0.9], axis=0).mean(axis=0)
    overhead = subject & (means @ up > np.quantile(poses[:, :3, 3] @ up, 0.9))
    if len(capture.scene.points) >= ENOUGH_POINTS:
        points = capture.scene.points.astype(np.float64)
        sky = _rise_above(points, means[overhead], up) > _SKY_GAP * reach
        if sky.sum() < subject.sum() / 2:  # or else it is what was photographed
            subject[overhead] = ~sky
    return Staging(subject, _upright(centre, up, poses))


def up_direction(capture: Capture) -> Array:
    known = capture.regimes.up
    return np.asarray(estimate_up(read_capture(capture.scene.poses)) if known is None else known)


def _rise_above(points: Array, means: Array, up: Array) -> Array:
    """How far each Gaussian is above the sparse points nearest to it. The sky has no points."""
    points = points[:: len(points) // _MEASURED_POINTS + 1]
    nearest = KDTree(points).query(means, _NEIGHBOURS)[1]
    return np.asarray(means @ up - np.median((points @ up)[nearest], axis=1))


def _upright(centre: Array, up: Array, poses: Array) -> Array:
    """The front is the side of the camera that faces the centre from furthest away."""
    front = poses[np.argmin(((poses[:, :3, 3] - centre) * poses[:, :3, 2]).sum(axis=1))]
    offset = front[:3, 3] - centre
    distance = float(np.linalg.norm(offset)) or 1.0
    # From straight above the centre, the photo's own axes decide.
    right = np.cross(up, offset + 1e-3 * distance * (front[:3, 0] + 2 * front[:3, 1]))
    right /= np.linalg.norm(right)
    origin = centre + up * min(offset @ up, _STEEPEST_LOOK * distance)
    matrix = np.eye(4)
    matrix[:3, :3] = _FIRST_DISTANCE / distance * np.stack([right, up, np.cross(right, up)])
    matrix[:3, 3] = -matrix[:3, :3] @ origin
    return matrix
