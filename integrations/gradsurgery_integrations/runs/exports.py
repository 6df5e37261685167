"""A trained model as files that other programs open."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from gradsurgery_integrations.runs.sharing.splat_writing import write_splats
from gradsurgery_integrations.runs.storage import atomic, write_json, write_text
from gradsurgery_integrations.scenes import View
from gradsurgery_integrations.training.backbones.fitting import plain_model
from gradsurgery_integrations.training.evaluation import Metrics, render_and_photo, score_model
from gradsurgery_integrations.training.photos import to_image
from gradsurgery_integrations.training.trainer import Trainer

PLY, SPZ, CAMERAS, PLY_TO_SPZ = "splats.ply", "splats.spz", "cameras.json", "ply_to_spz.json"
_PLY_TO_SPZ_VERSION = 1


def write_model(trainer: Trainer, folder: Path) -> Metrics:
    """Write the PLY, the SPZ, the matrix between them and the cameras.

    Returns their entries in metrics.json. The PLY's scores differ from the model's where it was
    baked, and because a file has one exposure for all views. `with_exposure` has the views' own.
    """
    capture, model = trainer.capture, plain_model(trainer.backbone.export(), trainer.backbone.setup)
    write_splats(model, capture, folder / PLY, upright=False, sky=True)
    shared, matrix = write_splats(model, capture, folder / SPZ, upright=True, sky=False)
    write_json(folder / PLY_TO_SPZ, {"version": _PLY_TO_SPZ_VERSION, "matrix": matrix.tolist()})
    cameras = [_inria_camera(index, view) for index, view in enumerate(capture.scene.views)]
    write_text(folder / CAMERAS, json.dumps(cameras) + "\n")
    scores = _summary(score_model(capture, model))
    if trainer.exposure is not None:
        scores["with_exposure"] = _summary(score_model(capture, model, expose=trainer.expose))
    return {
        "plys": {PLY: scores},
        # A PLY holds float32, too coarse for map coordinates: georeferenced scenes load shifted.
        "ply_origin": capture.scene.origin.tolist(),
        "spz": {"gaussians": shared},
    }


def _summary(scores: Metrics) -> Metrics:
    return {key: value for key, value in scores.items() if key != "views"}


def _inria_camera(index: int, view: View) -> dict[str, Any]:
    """An entry of Inria's cameras.json, with the principal point that theirs lack."""
    (fx, _, cx), (_, fy, cy), _ = view.intrinsics.tolist()
    return {
        "id": index,
        "img_name": view.name,
        "width": view.width,
        "height": view.height,
        "position": view.camera_to_world[:3, 3].tolist(),
        "rotation": view.camera_to_world[:3, :3].tolist(),
        "fx": fx,
        "fy": fy,
        "cx": cx,
        "cy": cy,
    }


def write_renders(trainer: Trainer, metrics: Metrics, folder: Path) -> None:
    """Write each scored view as a PNG, and note its file in the metrics."""
    for view in metrics["views"]:
        file = folder / render_name(view["index"], view["name"])
        with atomic(file) as picture:
            to_image(render_and_photo(trainer, view["index"])[0]).save(picture, "PNG")
        view["file"] = f"{folder.name}/{file.name}"


def render_name(index: int, image_name: str) -> str:
    """One flat name per view: the number keeps it unique, whatever folders the image was in."""
    words = re.findall(r"[\w-]+", re.sub(r"\.\w+$", "", image_name))
    return f"{index:05d}_{'_'.join(words)[-60:]}.png"
