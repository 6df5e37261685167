"""Points for a scene that has poses only."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pycolmap
from numpy.typing import NDArray
from scipy.spatial import KDTree

from gradsurgery_integrations.scenes.colmap import read_colmap
from gradsurgery_integrations.scenes.fingerprints import fingerprint, source_fingerprints
from gradsurgery_integrations.scenes.photos import PhotoSource
from gradsurgery_integrations.scenes.scene import Scene
from gradsurgery_integrations.scenes.sfm.features import (
    Features,
    at_working_size,
    blank_image,
    copy_name,
)
from gradsurgery_integrations.scenes.sfm.kept import kept
from gradsurgery_integrations.scenes.sfm.pairs import pairs_by_pose
from gradsurgery_integrations.scenes.sfm.progress import Tracker

_WORST_ERROR = 3  # times the median, as poses differ in precision


def with_triangulated_points(
    scene: Scene, views: Sequence[int], folder: Path | None, progress: Tracker
) -> Scene:
    """The scene with the points that `views` show, unless it had more. Poses stay as they are."""
    sources, poses = [at_working_size(scene.sources[i]) for i in views], scene.poses[list(views)]
    key = fingerprint(poses, np.array(list(source_fingerprints(sources).values())))
    with kept(folder, f"points-{key}", partial(_triangulate, sources, poses, progress)) as model:
        found = read_colmap(model, model)
    count = len(found.cloud.points)
    if count <= len(scene.points):
        note = (
            f"The scene has {len(scene.points)} points, and its photos match too little for more."
        )
        return replace(scene, notes=(*scene.notes, note))
    by_name = {shot.name: shot.depth for shot in found.shots}
    seen = {view: depth for i, view in enumerate(views) if (depth := by_name.get(copy_name(i)))}
    depths = _borrow_depths(scene.poses, seen) if seen else [None] * len(scene.views)
    note = f"The scene has {len(scene.points)} points: triangulated {count:,} from its photos"
    return replace(
        scene,
        views=[replace(view, depth=depth) for view, depth in zip(scene.views, depths, strict=True)],
        points=found.cloud.points.astype(np.float32),
        colors=found.cloud.colors,
        notes=(*scene.notes, note + (f", kept in {model}." if folder else ".")),
    )


def _borrow_depths(poses: NDArray[np.float64], known: dict[int, float]) -> list[float | None]:
    """A view that observes no point, as a test view, takes the depth of the camera most like it.

    With a near plane of its own, it would show Gaussians that its neighbours cull.
    """
    depths = np.array(list(known.values()))
    traits = np.hstack([poses[:, :3, 3] / np.median(depths), poses[:, :3, 2]])
    return list(depths[KDTree(traits[list(known)]).query(traits)[1]].tolist())


def _triangulate(
    sources: Sequence[PhotoSource],
    poses: NDArray[np.float64],
    progress: Tracker,
    scratch: Path,
    result: Path,
) -> None:
    model, cameras = pycolmap.Reconstruction(), []
    for index, (source, pose) in enumerate(zip(sources, poses, strict=True)):
        lens = source.lens
        camera = pycolmap.Camera(
            camera_id=index + 1,
            model="PINHOLE",
            width=int(lens.width),
            height=int(lens.height),
            params=[lens.fx, lens.fy, lens.cx, lens.cy],
            has_prior_focal_length=True,
        )
        cameras.append(camera)
        model.add_camera_with_trivial_rig(camera)
        world_to_camera = pycolmap.Rigid3d(np.linalg.inv(pose)[:3])
        model.add_image_with_trivial_frame(blank_image(index, camera), world_to_camera)
    features = Features(scratch, progress)
    features.extract(sources, cameras, faint=True)
    features.match(pairs_by_pose(poses))
    with progress("Triangulating", 1, "model") as report:
        with_all_points(model, features).write_binary(result)
        report(1)


def with_all_points(model: pycolmap.Reconstruction, features: Features) -> pycolmap.Reconstruction:
    """The model's cameras, with a point for every match that fits them: splats gain from each."""
    # One thread, so that the same photos give the same points.
    options = pycolmap.IncrementalPipelineOptions(num_threads=1, random_seed=0)
    options.triangulation.ignore_two_view_tracks = False
    scratch = features.database.parent
    model = pycolmap.triangulate_points(
        model, features.database, features.images, scratch, options=options
    )
    _drop_doubtful_points(model)
    return model


def _drop_doubtful_points(model: pycolmap.Reconstruction) -> None:
    """False matches, as along a row of windows, leave points in mid-air that fit less well."""
    errors = {key: point.error for key, point in model.points3D.items()}
    limit = _WORST_ERROR * statistics.median(errors.values() or [0])
    for key, error in errors.items():
        if error > limit:
            model.delete_point3D(key)
