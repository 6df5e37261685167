"""A run's folder or a 3DGS PLY, opened as a model with its capture."""

from __future__ import annotations

import logging
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch

from gradsurgery_integrations.runs.alignment import aligned
from gradsurgery_integrations.runs.checkpoint import read_checkpoint
from gradsurgery_integrations.runs.folder import CHECKPOINT
from gradsurgery_integrations.runs.open_options import OpenOptions
from gradsurgery_integrations.runs.results import METRICS, stored_metrics
from gradsurgery_integrations.runs.splat_reading import read_splats, trained_ply
from gradsurgery_integrations.training.backbones.fitting import plain_model
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.evaluation import resembles_photos
from gradsurgery_integrations.training.recipes import Recipe
from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings
from gradsurgery_integrations.training.trainer import Trainer

_warn = logging.getLogger(__name__).warning


@dataclass(frozen=True)
class _Record:
    """What a run wrote down about its scene. Empty for another program's file."""

    path: Path
    folder: Path
    settings: Mapping[str, Any] = field(default_factory=dict)
    source: Mapping[str, Any] = field(default_factory=dict)


def open_model(path: Path, options: OpenOptions = OpenOptions()) -> Trainer:  # noqa: B008
    """A trainer that holds the model and its capture, to render and score but not to train.

    A run opens from its checkpoint, with its photos' exposures. A PLY has one exposure for all.
    """
    path = path.expanduser()
    if (path / CHECKPOINT).is_file():
        return _open_checkpoint(path, options)
    ply = trained_ply(path)
    file, metrics = read_splats(ply), stored_metrics(ply.parent)
    record = _Record(path, ply.parent)
    if metrics is not None and ply.name in metrics["plys"]:
        record = _Record(path, ply.parent, metrics["settings"], metrics.get("source", {}))
    capture = _capture(record, options, is_ply=True)
    is_own = bool(record.settings) and _is_same_scene(capture, record)
    file = file if is_own else aligned(file, ply, capture)
    trainer = _blank_trainer(capture, Recipe(antialiased=file.antialiased), Budget())
    trainer.backbone = plain_model(file.in_frame_of(capture), trainer.backbone.setup)
    if path.is_dir() and metrics is not None:
        _restore_exposures(trainer, metrics["views"])
    if not is_own:
        warn_unless_alike(trainer, path)
    return trainer


def warn_unless_alike(trainer: Trainer, path: Path) -> None:
    if not resembles_photos(trainer):
        _warn(
            "%s looks like none of the photos tried: is it in the coordinates of %s?",
            path, trainer.capture.path,
        )  # fmt: skip


def _open_checkpoint(folder: Path, options: OpenOptions) -> Trainer:
    content = read_checkpoint(folder / CHECKPOINT)
    saved, run = content["settings"], content["run"]
    capture = _capture(_Record(folder, folder, saved, run.get("source", {})), options)
    looks = {name: saved.get(name, False) for name in ("antialiased", "exposure", "sh_degree")}
    trainer = _blank_trainer(capture, Recipe(**looks), Budget(**_fields_of(Budget, saved)))
    trainer.load_model(run["trainer"])
    if not trainer.finished:
        _warn("%s is unfinished: %d of %d renders.", folder, trainer.renders, saved["renders"])
    return trainer


def _blank_trainer(capture: Capture, recipe: Recipe, budget: Budget) -> Trainer:
    grouped = replace(recipe, grouping=capture.options.score_grouping)
    return Trainer(capture, Settings(grouped, budget))


def _restore_exposures(trainer: Trainer, views: list[dict[str, Any]]) -> None:
    """Those of the scored views, which are all that metrics.json has."""
    indices = {view.name: index for index, view in enumerate(trainer.capture.scene.views)}
    for view in views:
        if "gain" in view and view["name"] in indices:
            gain, offset = torch.tensor([view["gain"], view["offset"]]).to(trainer.capture.device)
            trainer.known_corrections[indices[view["name"]]] = torch.stack([gain.log(), offset])


def _capture(record: _Record, options: OpenOptions, *, is_ply: bool = False) -> Capture:
    """The scene, read as the run read it but for `options`."""
    scene, saved, sfm = _scene_path(record, options), record.settings, record.folder / "sfm"
    data = DataOptions(**_fields_of(DataOptions, {**saved, **record.source}))
    data = data.as_started(saved) if saved else data
    given = {name: value for name, value in vars(options).items() if value is not None}
    data = replace(data, **_fields_of(DataOptions, given))
    with tempfile.TemporaryDirectory() as copy:  # or a changed scene would add to the run's folder
        if saved and sfm.is_dir():
            shutil.copytree(sfm, copy, dirs_exist_ok=True)
        capture = Capture(scene, data, Path(copy))
    if not saved:
        return capture
    if not _is_same_scene(capture, record):
        if is_ply:  # which does not depend on the training frame
            return capture
        raise ValueError(
            f"{record.path} was trained on other cameras or points than those of {scene}: "
            "pass its own --scene, or open its PLY"
        )
    found = capture.identity()
    judged = ("photos", "masks", *(["intrinsics"] if options.downscale is None else []))
    if changed := [name for name in judged if saved.get(name, found[name]) != found[name]]:
        _warn("The %s differ from those behind %s.", " and ".join(changed), record.folder / METRICS)
    return capture


def _scene_path(record: _Record, options: OpenOptions) -> Path:
    if options.scene is not None:
        return options.scene
    if "scene" not in record.source:
        raise ValueError(f"{record.path} does not say which scene it is of: pass --scene")
    scene = Path(record.source["scene"])
    if not scene.exists():
        raise FileNotFoundError(f"the scene of {record.path} is no longer {scene}: pass --scene")
    return scene


def _is_same_scene(capture: Capture, record: _Record) -> bool:
    return bool(capture.identity()["scene"] == record.settings.get("scene"))


def _fields_of(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    return {each.name: values[each.name] for each in fields(kind) if each.name in values}
