"""The cameras and points of a COLMAP model."""

import os
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pycolmap
from numpy.typing import NDArray

from gradsurgery_integrations.scenes.colmap.model import ColmapModel, open_model
from gradsurgery_integrations.scenes.raw.capture import (
    LARGEST_COORDINATE,
    RawCapture,
    Shot,
    clean_name,
    finite_cloud,
    is_finite,
)
from gradsurgery_integrations.scenes.raw.file_index import FileIndex
from gradsurgery_integrations.scenes.raw.lens import PANORAMA, Lens
from gradsurgery_integrations.scenes.raw.photo_search import place_photos
from gradsurgery_integrations.scenes.raw.ply import find_cloud

_CHECKED_OBSERVATIONS = 32  # of each image


def read_colmap(folder: Path, root: Path) -> RawCapture:
    """Read the model in `folder`, whose images are under `root`."""
    model = open_model(folder)
    shots = _shots(model, root)
    xyz = np.ascontiguousarray(model.points["xyz"])
    cloud = finite_cloud(xyz, model.points["rgb"] / np.float32(255), model.files.get("points3D"))
    if len(cloud.points):
        _set_depths(shots, model, model.points["id"][is_finite(xyz)], cloud.points)
        cloud.notes += _absent_points(model)
    else:
        notes, cloud = cloud.notes, find_cloud(folder)
        cloud.notes += notes
    capture = RawCapture(list(shots.values()), cloud)
    beside = Path(os.path.relpath(folder, root)).as_posix()
    usual = ["images/", "", "../" if beside == "." else f"{beside}/"]
    placement = place_photos(FileIndex(), root, [shot.name for shot in capture.shots], usual)
    for shot, image in zip(capture.shots, placement.paths, strict=True):
        shot.image = image
    capture.photo_notes += placement.notes
    return capture


def _shots(model: ColmapModel, root: Path) -> dict[int, Shot]:
    source, lenses, shots = model.files["images"], _lenses(model), {}
    for image_id, image in model.reconstruction.images.items():
        try:
            name = clean_name(unquote(image.name) if model.is_text else image.name)
            lens, pose = lenses[image.camera_id], _camera_to_world(image.cam_from_world())
        except (ValueError, LookupError, RuntimeError) as error:
            raise ValueError(f"{source}: image {image_id}: {error}") from None
        if isinstance(lens, Lens):
            shots[image_id] = Shot(name, pose, lens, model.files.get("frames", source), root, name)
        else:
            shots[image_id] = Shot.failed(name, root, name, lens)
    framed = sum(len(list(frame.image_ids)) for frame in model.reconstruction.frames.values())
    if len(shots) < framed:
        raise ValueError(f"{source}: truncated: it has {len(shots)} of its frames' {framed} images")
    if not shots:
        raise ValueError(f"{source}: the model has no registered images")
    return shots


def _camera_to_world(cam_from_world: pycolmap.Rigid3d) -> NDArray[np.float64]:
    length = cam_from_world.rotation.norm()
    if not 0.9 < length < 1.1:  # pycolmap would turn zeros or NaN into the identity
        return np.full((3, 4), 0.0 if length < LARGEST_COORDINATE else np.nan)
    cam_from_world.rotation.normalize()
    return np.asarray(cam_from_world.inverse().matrix())


def _lenses(model: ColmapModel) -> dict[int, Lens | ValueError]:
    lenses: dict[int, Lens | ValueError] = {}
    for camera_id, camera in model.reconstruction.cameras.items():
        try:
            lenses[camera_id] = _lens(camera)
        except ValueError as error:
            lenses[camera_id] = ValueError(f"{model.files['cameras']}: camera {camera_id}: {error}")
    return lenses


def _lens(camera: pycolmap.Camera) -> Lens:
    if camera.model.name == PANORAMA:
        return Lens.panorama(camera.width, camera.height)
    if not (np.abs(camera.params) < LARGEST_COORDINATE).all():
        raise ValueError("the calibration is not finite")
    (fx, _, cx), (_, fy, cy), _ = camera.calibration_matrix().tolist()
    distortion = tuple(camera.params[camera.extra_params_idxs()].tolist())
    return Lens(camera.width, camera.height, fx, fy, cx, cy, camera.model.name, distortion)


def _absent_points(model: ColmapModel) -> list[str]:
    """A binary file's count shows that it is whole. A text file may have been filtered, or cut."""
    if not model.is_text:
        return []
    observed = np.concatenate([ids for _, ids in model.observations])
    absent = len(np.setdiff1d(observed, model.points["id"]))
    cause = "it was filtered, replaced or cut short"
    note = f"{model.files['points3D']} lacks {absent:,} points that images.txt observes: {cause}."
    return [note] if absent else []


def _set_depths(
    shots: dict[int, Shot], model: ColmapModel, ids: NDArray[np.uint64], points: NDArray[np.float64]
) -> None:
    for image_id, observed in model.observations:
        observed = np.sort(observed)  # sorted keys search several times faster
        rows = np.searchsorted(ids, observed)
        rows = rows[rows < len(ids)]
        rows = rows[ids[rows] == observed[: len(rows)]]
        shot = shots.get(image_id)
        if shot and len(rows) and (np.abs(shot.camera_to_world) < LARGEST_COORDINATE).all():
            pose = shot.camera_to_world
            offsets = points.take(rows, axis=0) - pose[:, 3]
            depth = float(np.median(offsets @ pose[:, 2]))
            sample = offsets[:: len(rows) // _CHECKED_OBSERVATIONS + 1] @ pose[:, :3]
            shot.depth = depth if depth > 0 and _sees_most(shot.lens, sample) else None


def _sees_most(lens: Lens, points: NDArray[np.float64]) -> bool:
    """Observations of a cloud that was swapped for another point anywhere, and give no depth."""
    if lens.model == PANORAMA or lens.is_fisheye:  # a pinhole's edges say little of these
        return True
    reach = np.array([lens.width / lens.fx, lens.height / lens.fy])  # twice the field of view
    is_seen = (np.abs(points[:, :2]) <= reach * points[:, 2:]).all(axis=1)
    return 2 * int(is_seen.sum()) > len(points)
