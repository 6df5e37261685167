"""`load_scene`: from a capture's files to a `Scene`."""

import math
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gradsurgery_integrations.scenes.layouts import hold_out_by_default, read_capture
from gradsurgery_integrations.scenes.raw.capture import LARGEST_COORDINATE, Fault, RawCapture, Shot
from gradsurgery_integrations.scenes.raw.lens import Lens
from gradsurgery_integrations.scenes.raw.notes import named
from gradsurgery_integrations.scenes.scene import Scene, View
from gradsurgery_integrations.scenes.sources import NO_PHOTO, photo_sources
from gradsurgery_integrations.scenes.store import PhotoStore

_ROTATION_TOLERANCE = 0.02  # lets through matrices that were saved with two decimals
_FAR_FROM_ORIGIN = 1000  # in scene radii; beyond it float32 cannot resolve a pixel


def load_scene(
    path: str | os.PathLike[str],
    *,
    downscale: float = 1,
    max_width: int | None = None,
    with_images: bool = True,
    images: str | os.PathLike[str] | None = None,
    cache_bytes: int = 2 << 30,
) -> Scene:
    """Read a scene folder, a COLMAP model folder or a pose file.

    A view or point that cannot be used is left out, and named in the scene's `notes`. Test views
    are chosen first, so they do not shift. An image that is damaged past its header is reported
    only when it is first used, and a text file cut inside its last line can pass for a whole one.

    Args:
        path: COLMAP (text or binary), `transforms*.json` or Inria's `cameras.json`.
        downscale: Divides the width and height of every image. Bicubic, from the smallest
            `images_M/` with M ≤ `downscale` if there is one.
        max_width: Photos that are still wider are shrunk to this.
        with_images: If False, only poses and points are read and the images need not exist.
        images: The folder of the photos, if `path` is a COLMAP model that is kept elsewhere.
        cache_bytes: The most memory that decoded photos may keep.

    Raises:
        FileNotFoundError: The scene, a file that it names, or most of its photos are missing.
        ValueError: A file, or most views, are malformed. The message names it and the cause.
    """
    if not 1 <= downscale < math.inf:
        raise ValueError(f"downscale must be at least 1, got {downscale}")
    if max_width is not None and max_width < 1:
        raise ValueError(f"max_width must be at least 1, got {max_width}")
    root = None if images is None else Path(images).expanduser()
    capture = read_capture(Path(path).expanduser(), root)
    poses = _rigid_poses(capture.shots)
    found, photo_notes = (
        photo_sources(capture.shots, downscale, max_width) if with_images else ([], [])
    )
    left_out = _note_faults(capture, capture.photo_notes if with_images else [])
    poses = poses[[shot.fault is None for shot in capture.shots]]
    shots = capture.shots = [shot for shot in capture.shots if shot.fault is None]
    if left_out and not any(shot.is_test for shot in shots):
        hold_out_by_default(capture)
    origin = _origin(poses[:, :3, 3], capture.cloud.points)
    poses[:, :3, 3] -= origin

    if with_images:
        sources = [source for source in found if source]
        lenses, photos = [source.lens for source in sources], PhotoStore(sources, cache_bytes)
        photo_notes = capture.photo_notes + photo_notes
    else:
        lenses, photos = [shot.lens.reduced(downscale) for shot in shots], None
    views = [_view(*parts) for parts in zip(shots, poses, lenses, strict=True)]
    points = (capture.cloud.points - origin).astype(np.float32)
    notes = (*capture.notes, *capture.cloud.notes, *photo_notes)
    split = capture.split or ""
    return Scene(views, points, capture.cloud.colors, split, origin, photos, notes, left_out)


def _view(shot: Shot, pose: NDArray[np.float64], lens: Lens) -> View:
    size = int(lens.width), int(lens.height)
    return View(shot.name, pose, lens.matrix(), *size, shot.is_test, shot.depth, shot.test_set)


def _rigid_poses(shots: list[Shot]) -> NDArray[np.float64]:
    """4 x 4 poses with exact rotations. A uniform scale, as exporters leave, is divided out."""

    def require(holds: NDArray[np.bool_] | np.bool_, fault: str) -> None:
        for index in np.flatnonzero(~holds):
            shot, poses[index] = shots[index], np.eye(4)
            error = ValueError(f"{shot.source}: the pose of {shot.name} {fault}")
            shot.fault = shot.fault or Fault("Bad pose", error)

    poses = np.tile(np.eye(4), (len(shots), 1, 1))
    poses[:, :3] = [shot.camera_to_world for shot in shots]
    rotations = poses[:, :3, :3]
    require((np.abs(poses) < LARGEST_COORDINATE).all(axis=(1, 2)), "is not finite")
    require(np.linalg.det(rotations) > 0, "is mirrored or singular, not a rotation")
    rotations /= np.cbrt(np.linalg.det(rotations))[:, None, None]

    def excess() -> NDArray[np.float64]:
        return rotations.transpose(0, 2, 1) @ rotations - np.eye(3)

    is_close = np.abs(excess()).max(axis=(1, 2)) < _ROTATION_TOLERANCE
    require(is_close, "is stretched or sheared, not a rotation")
    for _ in range(3):  # Newton steps towards the nearest rotation
        rotations -= rotations @ excess() / 2
    return poses


def _note_faults(capture: RawCapture, hints: list[str]) -> dict[str, str]:
    """Name the views that cannot be used, or raise if that is most of those to train on."""
    by_kind: dict[str, list[tuple[str, Exception]]] = defaultdict(list)
    for shot in capture.shots:
        if shot.fault:
            by_kind[shot.fault.kind].append((shot.name, shot.fault.error))
    if not by_kind:
        return {}
    count = f"{sum(map(len, by_kind.values()))} of the scene's {len(capture.shots)} views"
    needed = [shot for shot in capture.shots if not shot.is_test] or capture.shots
    if 2 * sum(shot.fault is not None for shot in needed) > len(needed):
        error = max(by_kind.values(), key=len)[0][1]
        message = " ".join([f"{error} ({count} are missing or unusable)", *hints])
        raise (type(error) if isinstance(error, OSError) else ValueError)(message)
    causes = (
        f"{kind}: {named([name for name, _ in faults])}"
        + ("." if kind == NO_PHOTO else f" ({faults[0][1]}).")
        for kind, faults in by_kind.items()
    )
    capture.notes.append(" ".join([f"Left out {count}.", *causes]))
    return {name: str(error) for faults in by_kind.values() for name, error in faults}


def _origin(positions: NDArray[np.float64], points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Zero, or for a georeferenced capture a point among its cameras."""
    centre: NDArray[np.float64] = np.median(positions, axis=0)
    radius = max(
        np.percentile(np.linalg.norm(sample - centre, axis=1), 90)
        for sample in (positions, points[:: len(points) // 1000 + 1])
        if len(sample)
    )
    return centre if np.linalg.norm(centre) > _FAR_FROM_ORIGIN * radius > 0 else np.zeros(3)
