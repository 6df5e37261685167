"""Poses and points for a folder of photos."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pycolmap
import torch

from gradsurgery_integrations.scenes.colmap import models_in
from gradsurgery_integrations.scenes.colmap.model import open_model
from gradsurgery_integrations.scenes.fingerprints import fingerprint, source_fingerprints
from gradsurgery_integrations.scenes.raw.notes import named
from gradsurgery_integrations.scenes.scene import Scene
from gradsurgery_integrations.scenes.sfm.features import Features
from gradsurgery_integrations.scenes.sfm.kept import kept
from gradsurgery_integrations.scenes.sfm.pairs import pairs_by_appearance
from gradsurgery_integrations.scenes.sfm.photo_folder import PhotoFolder, read_photo_folder
from gradsurgery_integrations.scenes.sfm.progress import Tracker
from gradsurgery_integrations.scenes.sfm.triangulation import with_all_points

_FEWEST_PHOTOS = 3


class ReconstructionError(ValueError):
    """The photos are too few, or match too little, to give poses."""


def photos_to_scene(
    root: Path, load: Callable[[Path], Scene], folder: Path | None, progress: Tracker
) -> Scene:
    """The scene of the photos under `root`. `load` reads a model whose names are relative to it."""
    photos = read_photo_folder(root)
    if len(photos.names) < _FEWEST_PHOTOS:
        found = f"{len(photos.names)} photos, where {_FEWEST_PHOTOS} are needed to compute poses."
        raise ReconstructionError(" ".join([f"It has {found}", *photos.notes]))
    digests = source_fingerprints(photos.sources)
    key = fingerprint(np.array([*photos.names, digests["photos"], digests["masks"]]))
    with kept(folder, f"poses-{key}", partial(_map, photos, progress)) as result:
        models = models_in(result)
        scene, groups = load(result / "0"), list(map(_image_names, models))
    placed = f"Structure from motion placed {len(groups[0])} of {len(photos.names)} photos"
    notes = [placed + (f", kept in {result}." if folder else "."), *_losses(photos.names, groups)]
    return replace(scene, notes=(*notes, *photos.notes, *scene.notes))


def _map(photos: PhotoFolder, progress: Tracker, scratch: Path, result: Path) -> None:
    features, total = Features(scratch, progress), len(photos.names)
    features.extract(photos.sources, photos.cameras())
    features.match(pairs_by_appearance(total, features.descriptors))
    options = pycolmap.IncrementalPipelineOptions(
        num_threads=torch.get_num_threads(), random_seed=0, min_model_size=_FEWEST_PHOTOS
    )
    with progress("Placing cameras", total, "photos") as report:
        placed = count(3)  # the first two are placed together
        models = pycolmap.incremental_mapping(
            features.database,
            features.images,
            scratch / "models",
            options,
            next_image_callback=lambda: report(min(next(placed), total)),
        )
    ranked = sorted(models.values(), key=lambda model: -model.num_reg_images())
    if not ranked or ranked[0].num_reg_images() < _FEWEST_PHOTOS:
        raise ReconstructionError(
            f"Structure from motion could not place its {total} photos: they must be sharp, "
            "overlap by half or more, and be taken from different spots."
        )
    ranked[0] = with_all_points(ranked[0], features)
    for number, model in enumerate(ranked):
        for image_id, image in model.images.items():
            image.name = photos.names[image_id - 1]
        (result / str(number)).mkdir()
        model.write_binary(result / str(number))


def _image_names(model: Path) -> set[str]:
    return {image.name for image in open_model(model).reconstruction.images.values()}


def _losses(names: list[str], groups: list[set[str]]) -> list[str]:
    """What became of the photos that are not in the first model."""
    notes = []
    apart = [sorted(rest) for group in groups[1:] if len(rest := group - groups[0]) > 1]
    if apart:
        listed = "; ".join(named(group) for group in apart)
        notes.append(
            f"The photos fall into {len(apart) + 1} separate models, as drone and street photos do "
            "when too little is seen in both. Add photos that lead from one to the other. Only the "
            f"largest is trained, without: {listed}."
        )
    if lost := sorted(set(names).difference(groups[0], *apart)):
        notes.append(f"{len(lost)} photos did not register: {named(lost)}.")
    return notes
