"""The settings of a run that starts from an earlier run or a 3DGS PLY."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from gradsurgery_integrations.runs.splat_reading import SplatFile
from gradsurgery_integrations.scenes.fingerprints import fingerprint
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.settings import Settings, Start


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
    start = Start(str(path), checksum, file.in_frame_of(capture))
    return replace(settings, budget=budget, start=start)
