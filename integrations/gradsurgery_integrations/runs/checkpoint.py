"""The checkpoint file, from which a run resumes."""

from __future__ import annotations

import logging
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gradsurgery_integrations._shortages import describe_shortage
from gradsurgery_integrations.runs.storage import atomic, versioned
from gradsurgery_integrations.training.run import Run, identify
from gradsurgery_integrations.training.settings import differences

CHECKPOINT_VERSION = 2
Checkpoint = dict[str, Any]

# Options that came after format 1, as its runs had them.
_FORMAT_1_RECIPE = {
    "exposure": False,
    "size_limit": False,
    "fit_decay": True,
    "unit_length": False,
    "short_memory": False,
    "prune_unused": False,
}
_FORMAT_1_DATA = {"train_on_all": False}


def save_checkpoint(run: Run, path: Path) -> None:
    content = {
        "version": CHECKPOINT_VERSION,
        "settings": run.identity,
        "pinned": run.pinned,
        "run": run.state_dict(),
    }
    with atomic(path) as file:
        torch.save(content, file)


def read_checkpoint(path: Path) -> Checkpoint:
    """The contents of a checkpoint of any format so far, if every byte is as it was written."""
    damaged = f"{path} is damaged or is not a gradsurgery checkpoint"
    advice = "restore a copy, or start again with --overwrite"
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch writes checksums but never reads them
                raise zipfile.BadZipFile("wrong checksum")
            file.seek(0)
            loaded = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # damage can raise nearly anything
            if describe_shortage(error):
                raise
            raise ValueError(f"{damaged}: {advice}") from error
    content = versioned(path, loaded, CHECKPOINT_VERSION)
    if content["version"] == 1:
        content["pinned"] = dict(_FORMAT_1_RECIPE)
    if not all(isinstance(content.get(part), dict) for part in ("settings", "pinned", "run")):
        raise ValueError(f"{damaged}: {advice}")
    return content


def load_checkpoint(run: Run, path: Path) -> None:
    """Continue from `path`, which must have been trained on the same scene and settings.

    A run that began before an option existed goes on without it, whatever today's default is.
    """
    content = read_checkpoint(path)
    saved, pinned = content["settings"], content["pinned"]
    capture, given = run.trainer.capture.as_started(saved), run.trainer.settings
    if content["version"] == 1:  # its default recipe took two views and filled gaps
        open_choices = [
            n for n in ("views_per_step", "pairing") if getattr(given.recipe, n) is None
        ]
        pinned |= {name: saved[name] for name in (*open_choices, "fill_gaps") if name in saved}
    settings = replace(given, recipe=replace(given.recipe, **pinned))
    identity = identify(capture, settings)
    if content["version"] == 1:  # what it has no record of cannot be compared
        saved = identity | _FORMAT_1_DATA | saved
    if changed := differences(saved, identity):
        raise ValueError(f"cannot resume {path} with a different scene or settings: {changed}")
    if settings != given:
        kept = ", ".join(f"{name}={value}" for name, value in pinned.items())
        logging.getLogger(__name__).warning("This run goes on as it was started, with %s.", kept)
    if settings != given or capture is not run.trainer.capture:
        run.restart(capture, settings)
    run.pinned = pinned
    run.load_state_dict(content["run"])
