"""Scores on held-out views, overall and by regime."""

from __future__ import annotations

from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from gradsurgery_integrations.losses import psnr, ssim
from gradsurgery_integrations.training.photos import over
from gradsurgery_integrations.training.trainer import Trainer

Metrics = dict[str, Any]
_PERFECT_PSNR = 100.0  # JSON has no infinity


@torch.no_grad()
def render_and_photo(trainer: Trainer, index: int) -> tuple[Tensor, Tensor]:
    capture = trainer.capture
    render = trainer.backbone.render(capture.cameras[index]).over(capture.background)
    return render.nan_to_num().clamp(0, 1), over(capture.photos[index], capture.background)


def evaluate(trainer: Trainer) -> Metrics:
    """The contents of metrics.json, but for the settings, history and diagnostics."""
    _refuse_diverged(trainer)
    capture = trainer.capture
    scores = {index: score for index in capture.scored if (score := _score(trainer, index))}
    if not scores:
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
        "renders": trainer.renders,
        "steps": trainer.steps,
        "gaussians": trainer.backbone.gaussians,
        "seconds": trainer.seconds,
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


def _refuse_diverged(trainer: Trainer) -> None:
    # Non-finite Gaussians are culled, so the scores would not show it. A stray few do no harm.
    for parameter in trainer.parameters():
        if (~parameter.isfinite()).sum() > 0.01 * parameter.numel():
            raise ValueError(f"training diverged within {trainer.renders} renders: lower lr_scale")


def _score(trainer: Trainer, index: int) -> dict[str, float] | None:
    mask = trainer.capture.photos[index].mask
    if mask is not None and not mask.any():
        return None
    render, photo = render_and_photo(trainer, index)
    decibels = float(psnr(render, photo, mask))
    return {"psnr": min(decibels, _PERFECT_PSNR), "ssim": float(ssim(render, photo, mask))}


def _means(scores: list[dict[str, float]]) -> dict[str, float]:
    return {key: fmean(score[key] for score in scores) for key in ("psnr", "ssim")}
