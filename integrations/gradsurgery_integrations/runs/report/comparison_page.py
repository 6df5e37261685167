"""The report of a comparison."""

from __future__ import annotations

from typing import Any

from gradsurgery_integrations.runs.report import charts, tables
from gradsurgery_integrations.runs.report.page import fill_page
from gradsurgery_integrations.runs.report.settings_in_words import settings_table


def comparison_page(comparison: dict[str, Any], title: str, galleries: list[dict[str, Any]]) -> str:
    """A gallery is one view: its `group`, `name`, `photo`, and `renders` by variant."""
    panels: dict[str, dict[str, Any]] = {}
    for variant in comparison["variants"]:
        curves = variant["curves"]
        columns = dict(curves["groups"])
        if len(columns) > 1:
            columns["mean of regimes"] = curves["regime_mean"]
        for column, seeds in columns.items():
            panels.setdefault(column, {})[variant["name"]] = (curves["renders"], seeds)
    sections = [
        (
            metric.upper(),
            tables.comparison_table(comparison, metric),
            tables.difference_table(comparison, metric),
            tables.published_comparison_table(comparison, metric),
        )
        for metric in ("psnr", "ssim")
    ]
    return fill_page(
        "comparison.html",
        title=title,
        comparison=comparison,
        galleries=galleries,
        sections=sections,
        note=tables.noise_note(comparison),
        published_note=tables.PUBLISHED_NOTE,
        curves=charts.psnr_curves(panels),
        settings=settings_table(comparison["settings"]),
    )
