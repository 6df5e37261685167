"""A run's settings as a table for people."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from gradsurgery_integrations.runs.report.tables import Rows
from gradsurgery_integrations.training.recipes import Recipe
from gradsurgery_integrations.training.settings import Budget, DataOptions

_TITLES = {
    "backbone": "Splatting method",
    "renders": "Training views rendered",
    "max_gaussians": "Most Gaussians allowed",
    "views_per_step": "Views in each step",
    "pairing": "How they are drawn",
    "grouping": "Regimes in training",
    "ratio": "Weights of the regimes",
    "rule": "Rule for their gradients",
    "scope": "Conflict is judged by",
    "rule_options": "Options of the rule",
    "lr_scale": "Factor on the learning rates",
    "unit_length": "Gradients of one length",
    "short_memory": "Lower betas for Adam",
    "fit_decay": "Decay of the position rate fitted to the run",
    "boost": "Higher rates for a short run",
    "late_decay": "Factor on the rates by the end",
    "antialiased": "Antialiasing",
    "sharp_start": "Small, opaque Gaussians at the start",
    "backdrop": "Distant Gaussians for the sky",
    "fill_gaps": "Gaussians on surfaces without points",
    "long_axis_split": "Splitting across the longest axis",
    "few_view_dropout": "Dropout under 30 views",
    "exposure": "Each photo's exposure fitted",
    "size_limit": "Gaussians kept small near the cameras",
    "prune_unused": "Least used Gaussians replaced",
    "prune_large": "Large Gaussians pruned",
    "sh_degree": "Degree of the spherical harmonics",
    "downscale": "Photos shrunk by a factor of",
    "score_grouping": "Regimes in the scores",
    "validation": "Scored on validation views",
    "train_on_all": "Trained on every photo",
}
_WORDS = {
    ("backbone", "vanilla"): "3DGS",
    ("backbone", "pixel"): "Pixel-GS",
    ("backbone", "scaffold"): "Scaffold-GS",
    ("pairing", "balanced"): "evenly from the regimes",
    ("pairing", "random"): "at random",
    ("pairing", "active"): "low loss with high loss",
    ("ratio", ""): "equal",
    ("scope", "None"): "the rule's own unit",
    ("rule_options", ""): "none",
}
_FOR_SEVERAL_VIEWS = ("rule", "scope", "rule_options")


def settings_table(settings: Mapping[str, Any]) -> Rows:
    """Those that a flag sets. The rest are fingerprints, which only a program can read."""
    names = [field.name for kind in (Budget, Recipe, DataOptions) for field in fields(kind)]
    idle = {"scene_rules", *(_FOR_SEVERAL_VIEWS if settings.get("views_per_step") == 1 else ())}
    if settings.get("downscale") == 1:  # which also stands for the default limit on the width
        idle.add("downscale")
    rows = [["Setting", "Value", "Flag"]]
    for name in (*names, "seed"):
        if name in settings and name not in idle:
            title = _TITLES.get(name, name.replace("_", " ").capitalize())
            rows.append([title, _in_words(name, settings[name]), f"--{name.replace('_', '-')}"])
    return rows


def _in_words(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    parts = value if isinstance(value, list) else [value]
    text = ", ".join(
        f"{part:,.10g}" if isinstance(part, int | float) else str(part) for part in parts
    )
    return _WORDS.get((name, text), text)
