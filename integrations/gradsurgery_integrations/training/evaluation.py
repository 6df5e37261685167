"""Scores on held-out views, overall and by regime."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from gradsurgery_integrations.cameras.geometry.arrays import sample_indices
from gradsurgery_integrations.losses import psnr, ssim
from gradsurgery_integrations.scenes import Photo
from gradsurgery_integrations.training.backbones.protocol import Backbone
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.photos import over
from gradsurgery_integrations.training.trainer import Trainer, sparing_background

Metrics = dict[str, Any]
Expose = Callable[[Tensor, int], Tensor]  # a render and its view's index, to the render as exposed
Perceptual = Callable[[Tensor, Tensor, Tensor | None], float]  # of a render, a photo and a mask
_TRIED_VIEWS = 8
_PERFECT_PSNR = 100.0  # JSON has no infinity


def render_and_photo(trainer: Trainer, index: int) -> tuple[Tensor, Tensor]:
    """A view's render and its photo as they are scored, each H x W x 3 in 0..1."""
    return _render_and_photo(trainer.capture, trainer.backbone, index, trainer.expose)


@torch.no_grad()
def _render_and_photo(
    capture: Capture, model: Backbone, index: int, expose: Expose | None
) -> tuple[Tensor, Tensor]:
    rendering, photo = model.render(capture.cameras[index]), capture.photos[index]
    image = rendering.over(capture.background)
    if expose is not None:
        image = sparing_background(image, expose(image, index), rendering, photo)
    return image.nan_to_num().clamp(0, 1), over(photo, capture.background)


def evaluate(trainer: Trainer) -> Metrics:
    """The contents of metrics.json, but for the settings, history and diagnostics."""
    _refuse_diverged(trainer)
    scores = score_model(trainer.capture, trainer.backbone, expose=trainer.expose)
    for view in scores["views"]:
        if (correction := trainer.correction(view["index"])) is not None:
            view["gain"], view["offset"] = correction[0].exp().tolist(), correction[1].tolist()
    return {
        **scores,
        "renders": trainer.renders,
        "steps": trainer.steps,
        "gaussians": trainer.backbone.gaussians,
        "seconds": trainer.seconds,
    }


def score_model(
    capture: Capture,
    model: Backbone,
    views: list[int] | None = None,
    expose: Expose | None = None,
    lpips: Perceptual | None = None,
) -> Metrics:
    """PSNR and SSIM overall, by regime and by view. `views` defaults to the held-out ones.

    `published` has the same as Horizon-GS's code scores them, overall and by test set. With no
    view to score, the means are None.
    """
    indices = capture.scored if views is None else views
    scores = {}
    for position, index in enumerate(indices):
        capture.photos.read_ahead(indices[position:])
        if score := _score(capture, model, index, expose, lpips):
            scores[index] = score
    if indices and not scores:
        raise ValueError(f"the masks in {capture.path} hide every pixel of the views to score")
    regimes = capture.by_regime(list(scores))
    groups = {
        name: {**_means([scores[index] for index in views]), "views": len(views)}
        for name, views in regimes.items()
    }
    return {
        **_means(list(scores.values())),
        "groups": groups,
        "regime_mean": _means(list(groups.values())),
        "published": _published_means(capture, scores),
        "views": [
            {"index": index, "name": capture.scene.views[index].name, "group": name} | scores[index]
            for name, views in regimes.items()
            for index in views
        ],
    }


def ranked_views(metrics: Metrics) -> dict[str, list[dict[str, Any]]]:
    """Each regime's scored views, worst first."""
    views = sorted(metrics["views"], key=lambda view: view["psnr"])
    return {name: [view for view in views if view["group"] == name] for name in metrics["groups"]}


def resembles_photos(trainer: Trainer) -> bool:
    """Whether the model beats one flat colour on any of a few training views."""
    capture = trainer.capture
    for position in sample_indices(len(capture.train), _TRIED_VIEWS):
        index = capture.train[position]
        (render, photo), mask = render_and_photo(trainer, index), capture.photos[index].mask
        if psnr(render, photo, mask) > psnr(photo.mean(dim=(0, 1)).expand_as(photo), photo, mask):
            return True
    return False


def _refuse_diverged(trainer: Trainer) -> None:
    # Non-finite Gaussians are culled, so the scores would not show it. A stray few do no harm.
    for parameter in trainer.parameters():
        if (~parameter.isfinite()).sum() > 0.01 * parameter.numel():
            raise ValueError(f"training diverged within {trainer.renders} renders: lower lr_scale")


def _score(
    capture: Capture, model: Backbone, index: int, expose: Expose | None, lpips: Perceptual | None
) -> Metrics | None:
    whole = capture.photos[index]
    mask = whole.mask
    if mask is not None and not mask.any():
        return None
    render, photo = _render_and_photo(capture, model, index, expose)
    perceptual = {} if lpips is None else {"lpips": lpips(render, photo, mask)}
    published = _likeness(_as_published(render, whole), _as_published(whole.rgb, whole))
    return {**_likeness(render, photo, mask), **perceptual, "published": published | perceptual}


def _likeness(render: Tensor, photo: Tensor, mask: Tensor | None = None) -> dict[str, float]:
    decibels = float(psnr(render, photo, mask))
    return {"psnr": min(decibels, _PERFECT_PSNR), "ssim": float(ssim(render, photo, mask))}


def _as_published(image: Tensor, photo: Photo) -> Tensor:
    """Cut down to 8 bits, and black where the photo is hidden: those pixels count as perfect."""
    levels = (image * 255 + 1e-3).floor_() / 255  # the margin keeps a photo's own levels
    shown = photo.alpha if photo.mask is None else photo.mask
    return levels if shown is None else levels * shown[..., None]


def _published_means(capture: Capture, scores: dict[int, Metrics]) -> Metrics:
    parts = defaultdict(list)
    for index, score in scores.items():
        parts[capture.scene.views[index].test_set].append(score["published"])
    return {
        **_means([score["published"] for score in scores.values()]),
        "test_sets": {
            name: {**_means(views), "views": len(views)} for name, views in parts.items() if name
        },
    }


def _means(scores: list[dict[str, float]]) -> dict[str, Any]:
    keys = ("psnr", "ssim", "lpips") if scores and "lpips" in scores[0] else ("psnr", "ssim")
    return {key: fmean(score[key] for score in scores) if scores else None for key in keys}
