"""A COLMAP model like the one that structure from motion would find in the pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pycolmap
from numpy.typing import NDArray

from gradsurgery_integrations.city.camera_paths import Pinhole

FEWEST_POINTS = 6000
PIXELS_PER_POINT = 770
TRACK_LENGTH = 10
NOISE_IN_PIXELS = 0.25


@dataclass(frozen=True)
class Snapshot:
    """A camera's picture, with the true depth of each pixel."""

    camera: Pinhole
    pixels: NDArray[np.uint8]
    depths: NDArray[np.float32]


def build_model(snapshots: Sequence[Snapshot], rng: np.random.Generator) -> pycolmap.Reconstruction:
    # Near views resolve more detail, so they find more of the features.
    shares = np.array([float(np.median(snapshot.depths)) ** -0.4 for snapshot in snapshots])
    pixels = sum(snapshot.depths.size for snapshot in snapshots)
    counts = np.ceil(max(FEWEST_POINTS, pixels // PIXELS_PER_POINT) * shares / shares.sum()).astype(
        int
    )
    found = [
        _features(snapshot, count, rng) for snapshot, count in zip(snapshots, counts, strict=True)
    ]
    points, colors, blur = (np.concatenate(column) for column in zip(*found, strict=True))
    observed = _tracks(snapshots, points, np.repeat(np.arange(len(snapshots)), counts), rng)
    kept = observed.sum(axis=0) >= 2
    points, colors, observed = points[kept], colors[kept], observed[:, kept]

    model = pycolmap.Reconstruction()
    tracks = [pycolmap.Track() for _ in points]
    for image_id, (snapshot, row) in enumerate(zip(snapshots, observed, strict=True), start=1):
        _add_image(model, image_id, snapshot.camera, points[row])
        for slot, point in enumerate(np.flatnonzero(row).tolist()):
            tracks[point].add_element(image_id, slot)
    measured = points + rng.normal(size=points.shape) * NOISE_IN_PIXELS * blur[kept, None]
    for point, track, color in zip(measured, tracks, colors, strict=True):
        model.add_point3D(point, track, color)
    return model


def _features(
    snapshot: Snapshot, count: int, rng: np.random.Generator
) -> tuple[NDArray[np.float64], NDArray[np.uint8], NDArray[np.float64]]:
    """Surface points, mostly where there is contrast; their colours; a pixel's size at each."""
    camera = snapshot.camera
    contrast = np.hypot(*np.gradient(snapshot.pixels[..., 1].astype(np.float64))).ravel()
    weights = contrast + contrast.mean() + 1e-9
    chosen = rng.choice(weights.size, min(count, weights.size), False, weights / weights.sum())
    rows, columns = np.divmod(np.resize(chosen, count), camera.width)
    depths = snapshot.depths[rows, columns].astype(np.float64)
    x, y = columns + 0.5 - camera.width / 2, rows + 0.5 - camera.height / 2
    local = np.column_stack([x / camera.focal, y / camera.focal, np.ones(count)]) * depths[:, None]
    points = camera.position + local @ camera.rotation.T
    return points, snapshot.pixels[rows, columns], depths / camera.focal


def _tracks(
    snapshots: Sequence[Snapshot],
    points: NDArray[np.float64],
    finders: NDArray[np.int64],
    rng: np.random.Generator,
) -> NDArray[np.bool_]:
    """Snapshots by points: of those that see a point, the ones nearest the one that found it."""
    visible = np.array([_sees(snapshot, points) for snapshot in snapshots])
    positions = np.array([snapshot.camera.position for snapshot in snapshots])
    baselines = np.linalg.norm(positions[:, None] - positions, axis=2)[:, finders]
    costs = np.where(visible, baselines * rng.uniform(1, 2, visible.shape), np.inf)
    longest = min(TRACK_LENGTH, len(snapshots)) - 1
    return np.asarray(visible & (costs <= np.partition(costs, longest, axis=0)[longest]))


def _sees(snapshot: Snapshot, points: NDArray[np.float64]) -> NDArray[np.bool_]:
    camera = snapshot.camera
    local = camera.to_camera(points)
    x, y = camera.to_pixels(local).T
    inside = (x > 0) & (x < camera.width) & (y > 0) & (y < camera.height)
    surface = snapshot.depths[(y * inside).astype(int), (x * inside).astype(int)]
    return np.asarray(inside & (np.abs(surface - local[:, 2]) < 2 * local[:, 2] / camera.focal))


def _add_image(
    model: pycolmap.Reconstruction, image_id: int, camera: Pinhole, seen: NDArray[np.float64]
) -> None:
    params = [camera.focal, camera.focal, camera.width / 2, camera.height / 2]
    camera_id = 1 if camera.name.startswith("aerial") else 2
    if not model.exists_camera(camera_id):
        size = {"width": camera.width, "height": camera.height}
        lens = pycolmap.Camera(camera_id=camera_id, model="PINHOLE", params=params, **size)
        model.add_camera_with_trivial_rig(lens)
    keypoints = camera.to_pixels(camera.to_camera(seen))
    image = pycolmap.Image(camera.name, keypoints, camera_id=camera_id, image_id=image_id)
    pose = pycolmap.Rigid3d(pycolmap.Rotation3d(camera.rotation), camera.position)
    model.add_image_with_trivial_frame(image, pose.inverse())
