"""The report of one training run."""

from __future__ import annotations

from typing import Any

from gradsurgery_integrations.runs.exports import CAMERAS, PLY, PLY_TO_SPZ, SPZ
from gradsurgery_integrations.runs.report import charts, tables
from gradsurgery_integrations.runs.report.page import fill_page
from gradsurgery_integrations.runs.report.settings_in_words import settings_table
from gradsurgery_integrations.runs.report.verdict import verdict
from gradsurgery_integrations.scene_regimes.plot import plot_cameras
from gradsurgery_integrations.training.evaluation import Metrics, ranked_views, render_and_photo
from gradsurgery_integrations.training.photos import to_image
from gradsurgery_integrations.training.trainer import Trainer


def run_page(trainer: Trainer, metrics: Metrics) -> str:
    capture, history = trainer.capture, metrics["history"]
    renders = [point["renders"] for point in history]
    curves = {
        name: (renders, [[point["groups"][name]["psnr"] for point in history]])
        for name in metrics["groups"]
    }
    rates = [point.get("conflict_rate", {}) for point in history]
    variance = metrics.get("variance")
    return fill_page(
        "run.html",
        title=capture.path.resolve().name,
        metrics=metrics,
        scored_on="validation" if capture.options.validation else "test",
        scores=tables.score_table(metrics),
        psnr=charts.psnr_curves({"PSNR per regime": curves}) if curves else None,
        conflicts=charts.conflict_map(renders, rates) if any(rates) else None,
        variance=variance,
        variances=variance and tables.variance_table(variance),
        regimes=capture.regimes,
        cameras=plot_cameras(capture.scene.poses, capture.regimes),
        typical=_typical_views(trainer, metrics),
        worst=[_scored(trainer, v[0], "worst") for v in ranked_views(metrics).values() if v[1:]],
        files=_file_table(metrics),
        verdict=verdict(trainer.optimizer.rule, metrics),
        start=trainer.settings.start and trainer.settings.start.name,
        settings=settings_table(metrics["settings"]),
    )


def _typical_views(trainer: Trainer, metrics: Metrics) -> list[dict[str, Any]]:
    """Each regime's median view, so that nothing is cherry-picked."""
    if metrics["views"]:
        ranked = ranked_views(metrics).values()
        return [_scored(trainer, views[len(views) // 2], "median") for views in ranked]
    regimes = trainer.capture.by_regime(trainer.capture.train).items()
    return [_example(trainer, v[len(v) // 2], f"a training view of {name}") for name, v in regimes]


def _scored(trainer: Trainer, view: dict[str, Any], rank: str) -> dict[str, Any]:
    return _example(trainer, view["index"], f"{view['group']}, {rank} view, {view['psnr']:.2f} dB")


def _example(trainer: Trainer, index: int, caption: str) -> dict[str, Any]:
    render, photo = map(to_image, render_and_photo(trainer, index))
    name = trainer.capture.scene.views[index].name
    return {"name": name, "caption": caption, "render": render, "photo": photo}


def _file_table(metrics: Metrics) -> tables.Rows:
    rows = [["File", "Use"]]
    if "spz" in metrics:
        score = tables.file_score(metrics["plys"][PLY])
        whole = "To edit or train on: the whole model, in the scene's coordinates."
        rows += [
            [SPZ, "To share, or to open in a web viewer: small, upright and without the sky."],
            [PLY, f"{whole} It scores {score}." if score else whole],
            [CAMERAS, f"The cameras of {PLY}, in Inria's layout."],
            [PLY_TO_SPZ, "The matrix from one model's coordinates to the other's."],
        ]
    return [*rows, ["metrics.json", "Every score on this page, and each view's."]]
