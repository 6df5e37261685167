"""A run's PLY in the coordinates of a scene that has been posed anew."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from gradsurgery_integrations.cameras.geometry.arrays import Floats
from gradsurgery_integrations.runs.exports import CAMERAS
from gradsurgery_integrations.runs.results import stored_metrics
from gradsurgery_integrations.runs.sharing.similarity import transformed
from gradsurgery_integrations.runs.splat_reading import SplatFile
from gradsurgery_integrations.scenes import load_scene
from gradsurgery_integrations.training.backbones.camera import Array
from gradsurgery_integrations.training.capture import Capture

_FEWEST_SHARED = 3
_SAME_PLACE, _SAME_LAYOUT = 1e-5, 0.05  # of the cameras' spread


def aligned(file: SplatFile, path: Path, capture: Capture) -> SplatFile:
    """`file`, moved with the photos that the run around `path` shares with the capture."""
    earlier = earlier_poses(path, capture)
    if (matrix := _similarity(earlier, capture)) is None:
        return file
    logging.getLogger(__name__).warning(
        "%s is moved into this scene's coordinates, by %d shared photos.", path, len(earlier)
    )
    return replace(file, splats=transformed(file.splats, matrix))


def earlier_poses(path: Path, capture: Capture) -> dict[int, Floats]:
    """By view of the capture, its pose in the PLY's coordinates, from the run's cameras.json."""
    metrics, cameras = stored_metrics(path.parent), path.with_name(CAMERAS)
    if metrics is None or path.name not in metrics["plys"] or not cameras.is_file():
        return {}
    scene = load_scene(cameras, with_images=False)
    poses = scene.poses
    poses[:, :3, 3] += scene.origin
    named = {view.name: pose for view, pose in zip(scene.views, poses, strict=True)}
    return {i: named[view.name] for i, view in enumerate(capture.scene.views) if view.name in named}


def _similarity(earlier: dict[int, Floats], capture: Capture) -> Array | None:
    """The similarity from the earlier poses to today's, if one is needed and fits.

    Structure from motion on more photos picks new axes and a new scale.
    """
    if len(earlier) < _FEWEST_SHARED:
        return None
    old, new = np.array(list(earlier.values())), capture.scene.poses[list(earlier)]
    sources, targets = old[:, :3, 3], new[:, :3, 3]

    def typical(offsets: Floats) -> float:
        return float(np.median(np.linalg.norm(offsets, axis=1)))

    old_spread, spread = (typical(each - each.mean(axis=0)) for each in (sources, targets))
    if not old_spread or typical(targets - sources) <= _SAME_PLACE * spread:
        return None
    turns = Rotation.from_matrix(new[:, :3, :3] @ old[:, :3, :3].transpose(0, 2, 1))
    matrix = np.eye(4)
    matrix[:3, :3] = spread / old_spread * turns.mean().as_matrix()
    offsets = targets - sources @ matrix[:3, :3].T
    matrix[:3, 3] = np.median(offsets, axis=0)
    return matrix if typical(offsets - matrix[:3, 3]) < _SAME_LAYOUT * spread else None
