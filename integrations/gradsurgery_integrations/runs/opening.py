"""A run's folder or a 3DGS PLY, opened as a model with its capture."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from gradsurgery_integrations.runs.checkpoint import read_checkpoint
from gradsurgery_integrations.runs.folder import CHECKPOINT
from gradsurgery_integrations.runs.open_options import OpenOptions
from gradsurgery_integrations.runs.splat_reading import read_splats
from gradsurgery_integrations.training.backbones.fitting import plain_model
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.recipes import Recipe
from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings
from gradsurgery_integrations.training.trainer import Trainer


def open_model(path: Path, options: OpenOptions = OpenOptions()) -> Trainer:  # noqa: B008
    """A trainer that holds the model and its capture, to render and score. It is not to train."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: give a run's folder, or a 3DGS PLY")
    if options.scene is None:
        raise ValueError(f"{path} does not say which scene it is of: pass --scene")
    if not path.is_dir():
        file = read_splats(path)
        capture = Capture(options.scene, _data_options({}, options))
        trainer = Trainer(capture, Settings(Recipe(antialiased=file.antialiased)))
        trainer.backbone = plain_model(file.in_frame_of(capture), trainer.backbone.setup)
        return trainer
    if not (path / CHECKPOINT).is_file():
        raise FileNotFoundError(f"{path} is not a run's folder: it has no {CHECKPOINT}")
    content = read_checkpoint(path / CHECKPOINT)
    saved = content["settings"]
    sfm = path / "sfm"
    capture = Capture(options.scene, _data_options(saved, options), sfm if sfm.is_dir() else None)
    if capture.identity()["scene"] != saved["scene"]:
        raise ValueError(f"{path} was not trained on the cameras and points of {options.scene}")
    trainer = Trainer(capture, _settings(saved))
    trainer.load_state_dict(content["run"]["trainer"])
    if not trainer.finished:
        logging.getLogger(__name__).warning(
            "%s is unfinished: %d of %d renders.", path, trainer.renders, saved["renders"]
        )
    return trainer


def _data_options(saved: Mapping[str, Any], options: OpenOptions) -> DataOptions:
    data = DataOptions(**_fields_of(DataOptions, saved))
    if saved:
        data = replace(data.as_started(saved), downscale=saved["downscale"])
    given = {name: value for name, value in vars(options).items() if value is not None}
    return replace(data, **_fields_of(DataOptions, given))


def _settings(saved: Mapping[str, Any]) -> Settings:
    """Options that are younger than the run stay off."""
    return Settings(Recipe(**_fields_of(Recipe, saved)), Budget(**_fields_of(Budget, saved)))


def _fields_of(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    found = {field.name: values[field.name] for field in fields(kind) if field.name in values}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in found.items()}
