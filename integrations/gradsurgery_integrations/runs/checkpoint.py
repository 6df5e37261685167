"""The checkpoint file, from which a run resumes."""

from __future__ import annotations

import pickle
from pathlib import Path

import torch

from gradsurgery_integrations.runs.storage import atomic, versioned
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import differences

CHECKPOINT_VERSION = 1


def save_checkpoint(run: Run, path: Path) -> None:
    content = {"version": CHECKPOINT_VERSION, "settings": run.identity, "run": run.state_dict()}
    with atomic(path) as file:
        torch.save(content, file)


def load_checkpoint(run: Run, path: Path) -> None:
    """Continue from `path`, which must have been trained on the same scene and settings."""
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError, LookupError) as error:
        raise ValueError(f"{path} is damaged or is not a gradsurgery checkpoint") from error
    content = versioned(path, loaded, CHECKPOINT_VERSION)
    if changed := differences(content["settings"], run.identity):
        raise ValueError(f"cannot resume {path} with different settings: {changed}")
    run.load_state_dict(content["run"])
