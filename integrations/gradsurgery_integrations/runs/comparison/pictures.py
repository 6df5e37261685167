"""The same view of each regime, kept from every variant for the comparison's page."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from gradsurgery_integrations.runs.storage import atomic, read_json
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.evaluation import Metrics, render_and_photo
from gradsurgery_integrations.training.photos import over, to_image
from gradsurgery_integrations.training.run import METRICS_VERSION
from gradsurgery_integrations.training.trainer import Trainer


def keep_pictures(trainer: Trainer, metrics: Metrics, run_file: Path) -> None:
    for view in _shown_views(metrics):
        with atomic(_picture_path(run_file, view)) as file:
            to_image(render_and_photo(trainer, view["index"])[0]).save(file, "PNG")


def galleries(capture: Capture, run_files: Mapping[str, Path]) -> list[dict[str, Any]]:
    """For each regime's view: its photo, and each variant's picture and score."""
    found: dict[int, dict[str, Any]] = {}
    for variant, run_file in run_files.items():
        for view in _shown_views(read_json(run_file, METRICS_VERSION)):
            if view["index"] not in found:
                photo = to_image(over(capture.photos[view["index"]], capture.background))
                found[view["index"]] = {**view, "photo": photo, "renders": {}}
            picture = _read_picture(_picture_path(run_file, view))
            render = {"picture": picture, "psnr": view["psnr"], "run": f"runs/{run_file.name}"}
            found[view["index"]]["renders"][variant] = render
    return list(found.values())


def _shown_views(metrics: Metrics) -> list[dict[str, Any]]:
    """Each regime's middle view by name: a choice that no score enters."""
    regimes = [[v for v in metrics["views"] if v["group"] == name] for name in metrics["groups"]]
    return [views[len(views) // 2] for views in regimes]


def _picture_path(run_file: Path, view: dict[str, Any]) -> Path:
    return run_file.with_name(f"{run_file.stem}-{view['index']}.png")


def _read_picture(path: Path) -> Image.Image | None:
    """None if it is missing or damaged, which is no reason to train its run again."""
    try:
        with Image.open(path) as picture:
            return picture.convert("RGB")
    except (OSError, SyntaxError):
        return None
