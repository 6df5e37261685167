"""The settings of a run that starts from an earlier run or a 3DGS PLY."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from gradsurgery_integrations.runs.alignment import aligned, earlier_poses
from gradsurgery_integrations.runs.results import stored_metrics
from gradsurgery_integrations.runs.splat_reading import SplatFile
from gradsurgery_integrations.scenes.fingerprints import fingerprint
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.evaluation import Metrics
from gradsurgery_integrations.training.settings import Settings, Start

_warn = logging.getLogger(__name__).warning


def starting_from(file: SplatFile, path: Path, capture: Capture, settings: Settings) -> Settings:
    """`settings`, with the Gaussians of `file` and a default cap that has room for them."""
    count, budget = len(file.splats["means"]), settings.budget
    if count > budget.cap(capture.device.type):
        if budget.max_gaussians is not None:
            raise ValueError(
                f"{path} has {count:,} Gaussians, over --max-gaussians: raise it or leave it out"
            )
        budget = replace(budget, max_gaussians=count)
    checksum = fingerprint(*(values.numpy() for values in file.splats.values()))
    file = aligned(file, path, capture)
    metrics = stored_metrics(path.parent)
    if metrics is not None and (seen := _seen_before(path, metrics, capture)):
        _warn(
            "%s was trained on %d of the %d views scored now, which will score too high.",
            path, seen, len(capture.scored),
        )  # fmt: skip
    same = metrics is not None and metrics["settings"].get("scene") == capture.identity()["scene"]
    start = Start(str(path), checksum, file.in_frame_of(capture), same)
    # Other photos may not show all of the model, and what they miss would count as unused.
    recipe = settings.recipe if same else replace(settings.recipe, prune_unused=False)
    return replace(settings, recipe=recipe, budget=budget, start=start)


def _seen_before(path: Path, metrics: Metrics, capture: Capture) -> int:
    """How many scored views the earlier run trained on: more photos shift every 8th."""
    earlier, views = earlier_poses(path, capture), capture.scene.views
    unseen = {view["name"] for view in metrics["views"]}
    if metrics["settings"].get("validation"):
        unseen |= {view.name for view in views if view.is_test}
    return sum(index in earlier and views[index].name not in unseen for index in capture.scored)
