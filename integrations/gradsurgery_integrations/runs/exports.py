"""A trained model as files that other programs open."""

from __future__ import annotations

import math
import re
from pathlib import Path

import torch
from torch.nn.functional import normalize, pad

from gradsurgery_integrations.runs.storage import atomic
from gradsurgery_integrations.training.backbones.camera import Frame
from gradsurgery_integrations.training.backbones.fitting import for_stock_filter, plain_model
from gradsurgery_integrations.training.backbones.protocol import Backbone
from gradsurgery_integrations.training.backbones.vanilla import Vanilla
from gradsurgery_integrations.training.evaluation import Metrics, render_and_photo, score_model
from gradsurgery_integrations.training.photos import to_image
from gradsurgery_integrations.training.trainer import Trainer

PLY, ANTIALIASED_PLY = "splats.ply", "splats_antialiased.ply"
_JUDGING_VIEWS = 16  # of each regime
_HIGHER_HARMONICS = 15  # many viewers read degree 3 only
_ANTIALIASED_MARK = b"comment SplatRenderMode: mip\n"  # Brush's convention


def write_plys(trainer: Trainer, folder: Path) -> dict[str, Metrics]:
    """Write a PLY for any 3DGS renderer, and one more if the model is antialiased.

    Returns each file's scores, which differ from the model's where it was baked or refitted, and
    because a file has one exposure for all views. `with_exposure` has the views' own.
    """
    model = plain_model(trainer.backbone.export(), trainer.backbone.setup)
    models = {PLY: model}
    if model.setup.recipe.antialiased:
        models = {PLY: _best_for_stock_filter(model, trainer), ANTIALIASED_PLY: model}
    scores = {}
    for name, model in models.items():
        _write_ply(model, trainer.capture.frame, folder / name)
        scores[name] = _summary(score_model(trainer.capture, model))
        if trainer.exposure is not None:
            exposed = score_model(trainer.capture, model, expose=trainer.expose)
            scores[name]["with_exposure"] = _summary(exposed)
    return scores


def _summary(scores: Metrics) -> Metrics:
    return {key: value for key, value in scores.items() if key != "views"}


def _best_for_stock_filter(model: Vanilla, trainer: Trainer) -> Vanilla:
    """Refitted, unless so little is thinner than a pixel that the fit loses more than it gains."""
    capture, refitted = trainer.capture, for_stock_filter(model)
    regimes = capture.by_regime(capture.train).values()
    judges = [
        view for views in regimes for view in views[:: math.ceil(len(views) / _JUDGING_VIEWS)]
    ]

    def psnr(candidate: Vanilla) -> float:
        return float(score_model(capture, candidate, judges, trainer.expose)["regime_mean"]["psnr"])

    return max(plain_model(model.export(), refitted.setup), refitted, key=psnr)


def _write_ply(model: Backbone, frame: Frame, path: Path) -> None:
    """Write the Gaussians in the 3DGS layout and in the scene's own coordinates."""
    from gsplat import export_splats

    splats = {name: value.cpu() for name, value in model.export().items()}
    splats["means"] = torch.from_numpy(frame.to_world(splats["means"].double().numpy())).float()
    splats["scales"] = splats["scales"] + math.log(frame.radius)
    splats["quats"] = normalize(splats["quats"], dim=1)
    splats["shN"] = pad(splats["shN"], (0, 0, 0, _HIGHER_HARMONICS - splats["shN"].shape[1]))
    # gsplat drops non-finite Gaussians itself, but for one bad opacity it drops them all.
    kept = splats["opacities"].isfinite()
    splats = {name: value[kept] for name, value in splats.items()}
    content = export_splats(**splats, format="ply")
    if model.setup.recipe.antialiased:
        content = content.replace(b"element vertex", _ANTIALIASED_MARK + b"element vertex", 1)
    with atomic(path) as file:
        file.write(content)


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
