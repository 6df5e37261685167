"""Points for a scene that has poses only."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pycolmap
from numpy.typing import NDArray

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
    depths = {view: by_name.get(copy_name(index)) for index, view in enumerate(views)}
    note = f"The scene has {len(scene.points)} points: triangulated {count:,} from its photos"
    return replace(
        scene,
        views=[replace(view, depth=depths.get(index)) for index, view in enumerate(scene.views)],
        points=found.cloud.points.astype(np.float32),
        colors=found.cloud.colors,
        notes=(*scene.notes, note + (f", kept in {model}." if folder else ".")),
    )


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
    features.extract(sources, cameras)
    features.match(pairs_by_pose(poses))
    # One thread, so that the same photos give the same points.
    options = pycolmap.IncrementalPipelineOptions(num_threads=1, random_seed=0)
    options.triangulation.ignore_two_view_tracks = False
    with progress("Triangulating", 1, "model") as report:
        pycolmap.triangulate_points(
            model, features.database, features.images, result, True, options
        )
        report(1)
