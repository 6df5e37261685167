"""The report of one training run."""

from __future__ import annotations

from typing import Any

from gradsurgery_integrations.runs.report import charts, tables
from gradsurgery_integrations.runs.report.page import fill_page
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
        examples=_examples(trainer, metrics),
        settings=tables.settings_table(metrics["settings"]),
    )


def _examples(trainer: Trainer, metrics: Metrics) -> list[dict[str, Any]]:
    """The median and the worst view of each regime, so that nothing is cherry-picked."""
    examples = []
    for views in ranked_views(metrics).values():
        picks = {"median": views[len(views) // 2], "worst": views[0]}
        for rank, view in list(picks.items())[: len(views)]:
            render, photo = map(to_image, render_and_photo(trainer, view["index"]))
            examples.append({**view, "rank": rank, "render": render, "photo": photo})
    return examples
