"""`load_scene`: from a capture's files to a `Scene`."""

import math
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gradsurgery_integrations.scenes.layouts import read_capture
from gradsurgery_integrations.scenes.photos import PhotoSource
from gradsurgery_integrations.scenes.raw.capture import LARGEST_COORDINATE, Shot
from gradsurgery_integrations.scenes.raw.image_files import ImageFile, existing, find_image, measure
from gradsurgery_integrations.scenes.raw.lens import Lens
from gradsurgery_integrations.scenes.scene import Scene, View
from gradsurgery_integrations.scenes.store import PhotoStore

_ROTATION_TOLERANCE = 0.02  # lets through matrices that were saved with two decimals
_FAR_FROM_ORIGIN = 1000  # in scene radii; beyond it float32 cannot resolve a pixel


def load_scene(
    path: str | os.PathLike[str],
    *,
    downscale: float = 1,
    with_images: bool = True,
    cache_bytes: int = 2 << 30,
) -> Scene:
    """Read a scene folder, a COLMAP model folder or a pose file.

    Args:
        path: COLMAP (text or binary), `transforms*.json` or Inria's `cameras.json`.
        downscale: Divides the width and height of every image.
        with_images: If False, only poses and points are read and the images need not exist.
        cache_bytes: The most memory that decoded photos may keep.

    Raises:
        FileNotFoundError: The scene or a file that it names is missing.
        ValueError: A file is malformed. The message names it and the cause.
    """
    if not 1 <= downscale < math.inf:
        raise ValueError(f"downscale must be at least 1, got {downscale}")
    capture = read_capture(Path(path).expanduser())
    poses = _rigid_poses(capture.shots)
    origin = _origin(poses[:, :3, 3], capture.cloud.points)
    poses[:, :3, 3] -= origin

    if with_images:
        sources = _photo_sources(capture.shots, downscale)
        lenses, photos = [source.lens for source in sources], PhotoStore(sources, cache_bytes)
    else:
        lenses, photos = [_reduced(shot.lens, downscale) for shot in capture.shots], None
    views = [
        View(s.name, pose, lens.matrix(), int(lens.width), int(lens.height), s.is_test, s.depth)
        for s, pose, lens in zip(capture.shots, poses, lenses, strict=True)
    ]
    points = (capture.cloud.points - origin).astype(np.float32)
    return Scene(views, points, capture.cloud.colors, capture.split or "", origin, photos)


def _rigid_poses(shots: list[Shot]) -> NDArray[np.float64]:
    """4 x 4 poses with exact rotations. A uniform scale, as exporters leave, is divided out."""

    def require(holds: NDArray[np.bool_] | np.bool_, fault: str) -> None:
        if not holds.all():
            shot = shots[int(holds.argmin())]
            raise ValueError(f"{shot.source}: the pose of {shot.name} {fault}")

    poses = np.tile(np.eye(4), (len(shots), 1, 1))
    poses[:, :3] = [shot.camera_to_world for shot in shots]
    require((np.abs(poses) < LARGEST_COORDINATE).all(axis=(1, 2)), "is not finite")
    volumes = np.linalg.det(poses[:, :3, :3])
    require(volumes > 0, "is mirrored or singular, not a rotation")
    rotations = poses[:, :3, :3] / np.cbrt(volumes)[:, None, None]
    for _ in range(3):  # Newton steps towards the nearest rotation
        excess = rotations.transpose(0, 2, 1) @ rotations - np.eye(3)
        is_close = np.abs(excess).max(axis=(1, 2)) < _ROTATION_TOLERANCE
        require(is_close, "is stretched or sheared, not a rotation")
        rotations -= rotations @ excess / 2
    poses[:, :3, :3] = rotations
    return poses


def _origin(positions: NDArray[np.float64], points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Zero, or for a georeferenced capture a point among its cameras."""
    centre: NDArray[np.float64] = np.median(positions, axis=0)
    radius = max(
        np.percentile(np.linalg.norm(sample - centre, axis=1), 90)
        for sample in (positions, points[:: len(points) // 1000 + 1])
        if len(sample)
    )
    return centre if np.linalg.norm(centre) > _FAR_FROM_ORIGIN * radius > 0 else np.zeros(3)


def _reduced(lens: Lens, factor: float) -> Lens:
    return lens.resized((max(1, round(lens.width / factor)), max(1, round(lens.height / factor))))


def _photo_sources(shots: list[Shot], downscale: float) -> list[PhotoSource]:
    files = [find_image(shot.folder, shot.image, downscale) for shot in shots]
    missing = [shot for shot, file in zip(shots, files, strict=True) if file is None]
    if missing:
        first = missing[0]
        smaller = find_image(first.folder, first.image, downscale=64)
        hint = f"; there is a copy for a downscale of {smaller.reduction}" if smaller else ""
        raise FileNotFoundError(
            f"{first.folder / first.image}: image not found "
            f"({len(missing)} of the scene's {len(shots)} images are missing){hint}"
        )
    return [_source(shot, file, downscale) for shot, file in zip(shots, files, strict=True) if file]


def _source(shot: Shot, file: ImageFile, downscale: float) -> PhotoSource:
    image = measure(file.path, shot.lens)
    lens = _reduced(shot.lens.resized(image.size), downscale / file.reduction)
    mask = None
    if shot.mask:
        path = existing(shot.folder, shot.mask)
        if path is None:
            raise FileNotFoundError(f"{shot.folder / shot.mask}: mask of {shot.name} not found")
        mask = measure(path, shot.lens)
    return PhotoSource(image, mask, lens)
