"""The scene that a run trains on: what its files hold, and what has to be computed."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from gradsurgery_integrations.scenes import Scene, load_scene
from gradsurgery_integrations.scenes.layouts import ForeignPosesError, NoPosesError, first_model
from gradsurgery_integrations.scenes.sfm import (
    ReconstructionError,
    Tracker,
    photos_to_scene,
    with_triangulated_points,
)
from gradsurgery_integrations.training.settings import FIRST_SCENE_RULES, DataOptions

ENOUGH_POINTS = 100
_DEFAULT_WIDTH = 1600  # as in 3DGS


def complete_scene(
    path: Path, options: DataOptions, sfm_folder: Path | None, progress: Tracker
) -> Scene:
    """The scene at `path`, with poses and, if its photos allow, points. It has no cache."""
    path, downscale = path.expanduser(), 1 if options.downscale is None else options.downscale
    load = partial(load_scene, downscale=downscale, cache_bytes=0)
    if options.scene_rules == FIRST_SCENE_RULES:
        return load(first_model(path))
    load = partial(load, max_width=_DEFAULT_WIDTH if options.downscale is None else None)
    try:
        scene = load(path)
    except NoPosesError as no_poses:
        try:
            scene = photos_to_scene(path, partial(load, images=path), sfm_folder, progress)
        except ReconstructionError as error:
            raise ValueError(f"{no_poses}. {error}") from None
        if isinstance(no_poses, ForeignPosesError):
            return replace(scene, notes=(f"{no_poses}.", *scene.notes))
        return scene
    views = range(len(scene.views)) if options.train_on_all else scene.train_indices
    if len(scene.points) >= ENOUGH_POINTS or len(views) < 2:
        return scene
    return with_triangulated_points(scene, views, sfm_folder, progress)
