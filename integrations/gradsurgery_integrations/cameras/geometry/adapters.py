"""Poses from the camera objects of other trainers, recognised by their attributes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsurgery_integrations.cameras.geometry.arrays import Floats, as_floats


def poses_of(cameras: Any) -> Floats:
    """Camera-to-world matrices in OpenCV axes, in the order that `cameras` is indexed.

    Takes a list of Inria 3DGS, Scaffold-GS or Pixel-GS cameras, the `Dataset` or `Parser` of
    gsplat's examples, or nerfstudio's `Cameras` or a dataset that holds them. Anything else is
    converted to an array as it is.
    """
    if hasattr(cameras, "parser") and hasattr(cameras, "indices"):
        chosen: Floats = poses_of(cameras.parser)[np.asarray(cameras.indices)]
        return chosen
    if hasattr(cameras, "camtoworlds"):
        return as_floats(cameras.camtoworlds, "camtoworlds")
    if hasattr(cameras, "camera_to_worlds"):
        return _from_opengl(as_floats(cameras.camera_to_worlds, "camera_to_worlds"))
    if hasattr(getattr(cameras, "cameras", None), "camera_to_worlds"):
        return poses_of(cameras.cameras)
    if isinstance(cameras, Sequence) and cameras and hasattr(cameras[0], "world_view_transform"):
        # The Inria family stores world-to-camera transposed, for row vectors.
        transposed = as_floats([camera.world_view_transform for camera in cameras], "cameras")
        return np.linalg.inv(transposed.swapaxes(1, 2))
    return as_floats(cameras, "poses")


def points_of(cameras: Any) -> Any:
    """The sparse points that gsplat's `Dataset` or `Parser` carries, else None."""
    parser = getattr(cameras, "parser", cameras)
    return getattr(parser, "points", None) if hasattr(parser, "camtoworlds") else None


def _from_opengl(matrices: Floats) -> Floats:
    rows = matrices.reshape(-1, *matrices.shape[-2:])[:, :3]
    poses = np.tile(np.eye(4), (len(rows), 1, 1))
    poses[:, :3] = rows * [1, -1, -1, 1]
    return poses
