"""COLMAP scenes: a model beside `images/` and, optionally, `masks/`."""

import os
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pycolmap
from numpy.typing import NDArray

from gradsurgery_integrations.scenes.colmap.binary import read_observations, read_points
from gradsurgery_integrations.scenes.colmap.model import ColmapModel, is_model, open_model
from gradsurgery_integrations.scenes.raw.capture import (
    Cloud,
    RawCapture,
    Shot,
    checked_cloud,
    clean_name,
)
from gradsurgery_integrations.scenes.raw.image_files import find_mask, relocate
from gradsurgery_integrations.scenes.raw.lens import PANORAMA, Lens
from gradsurgery_integrations.scenes.raw.ply import find_cloud


def read_colmap(folder: Path, root: Path) -> RawCapture:
    """Read the model in `folder`, whose images are under `root`."""
    with open_model(folder) as model:
        shots = _shots(model, root)
        cloud = Cloud()
        if model.points:
            points = read_points(model.points)
            cloud = checked_cloud(
                np.ascontiguousarray(points["xyz"]),
                points["rgb"] / np.float32(255),
                model.files["points3D"],
            )
            _set_depths(shots, model, np.ascontiguousarray(points["id"]), cloud.points)
    ordered = list(shots.values())
    has_masks = (root / "masks").is_dir()
    images = relocate(root, [shot.name for shot in ordered], prefix="images/")
    for shot, image in zip(ordered, images, strict=True):
        shot.image = image
        shot.mask = find_mask(root, image.removeprefix("images/")) if has_masks else None
    return RawCapture(ordered, cloud if len(cloud.points) else find_cloud(folder))


def find_model(root: Path) -> Path | None:
    """A scene folder's model: `sparse/0` by convention, else wherever else COLMAP puts one."""
    numbered = sorted(root.glob("sparse/[0-9]*"))
    return next(filter(is_model, [root / "sparse/0", root / "sparse", *numbered]), None)


def find_root(model: Path) -> Path:
    """The scene folder of a model folder: the nearest one above it that has images."""
    model = Path(os.path.abspath(model))  # without following links, which may lead out of the scene
    folders = [model, *model.parents][:4]
    with_images = (f for f in folders if any(path.is_dir() for path in f.glob("images*")))
    return next(with_images, model)


def _shots(model: ColmapModel, root: Path) -> dict[int, Shot]:
    source, lenses, shots = model.files["images"], _lenses(model), {}
    for image_id, image in model.reconstruction.images.items():
        try:
            name = clean_name(unquote(image.name) if model.is_text else image.name)
            lens, pose = lenses[image.camera_id], _camera_to_world(image.cam_from_world())
        except (ValueError, LookupError, RuntimeError) as error:
            raise ValueError(f"{source}: image {image_id}: {error}") from None
        pose_source = model.files.get("frames", source)
        shots[image_id] = Shot(name, pose, lens, pose_source, root, name)
    if not shots:
        raise ValueError(f"{source}: the model has no registered images")
    return shots


def _camera_to_world(cam_from_world: pycolmap.Rigid3d) -> NDArray[np.float64]:
    length = cam_from_world.rotation.norm()
    if not 0.9 < length < 1.1:  # pycolmap would turn zeros or NaN into the identity
        return np.full((3, 4), 0.0 if np.isfinite(length) else np.nan)
    cam_from_world.rotation.normalize()
    return np.asarray(cam_from_world.inverse().matrix())


def _lenses(model: ColmapModel) -> dict[int, Lens]:
    lenses = {}
    for camera_id, camera in model.reconstruction.cameras.items():
        try:
            lenses[camera_id] = _lens(camera)
        except ValueError as error:
            raise ValueError(f"{model.files['cameras']}: camera {camera_id}: {error}") from None
    return lenses


def _lens(camera: pycolmap.Camera) -> Lens:
    if camera.model.name == PANORAMA:
        return Lens.panorama(camera.width, camera.height)
    (fx, _, cx), (_, fy, cy), _ = camera.calibration_matrix().tolist()
    distortion = tuple(camera.params[camera.extra_params_idxs()].tolist())
    return Lens(camera.width, camera.height, fx, fy, cx, cy, camera.model.name, distortion)


def _set_depths(
    shots: dict[int, Shot], model: ColmapModel, ids: NDArray[np.uint64], points: NDArray[np.float64]
) -> None:
    for image_id, observed in read_observations(model.images):
        observed = np.sort(observed)  # sorted keys search several times faster
        rows = np.searchsorted(ids, observed)
        rows = rows[rows < len(ids)]
        rows = rows[ids[rows] == observed[: len(rows)]]
        # A binary file's count has shown it to be whole, so there the points were filtered out.
        if model.is_text and len(rows) < len(observed):
            raise ValueError(
                f"{model.files['points3D']}: truncated: it lacks points that "
                f"{shots[image_id].name} observes; delete the file to do without points"
            )
        if len(rows):
            pose = shots[image_id].camera_to_world
            depth = float(np.median((points.take(rows, axis=0) - pose[:, 3]) @ pose[:, 2]))
            shots[image_id].depth = depth if depth > 0 else None
