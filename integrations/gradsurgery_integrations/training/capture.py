"""A scene made ready for training: loaded once, then shared by any number of runs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gradsurgery_integrations.cameras import Regimes
from gradsurgery_integrations.scene_regimes import split_scene
from gradsurgery_integrations.scenes.fingerprints import fingerprint, source_fingerprints
from gradsurgery_integrations.scenes.sfm import Tracker, untracked
from gradsurgery_integrations.scenes.store import PhotoStore
from gradsurgery_integrations.training.backbones.camera import Camera, Frame, clearances
from gradsurgery_integrations.training.recipes import require
from gradsurgery_integrations.training.scene_loading import complete_scene
from gradsurgery_integrations.training.settings import FIRST_SCENE_RULES, DataOptions

_VALIDATION_EVERY = 8


class Capture:
    """Cameras and photos on the device, the views to train on and the views to score.

    Poses or points that the scene lacks are computed, and kept in `sfm_folder` if there is one.

    - With under 100 points, more are triangulated from the training photos, and the poses stay as
      they are. If that fails, points are placed at random depths behind random pixels.
    - Without poses, structure from motion runs on features found at up to 1,600 pixels, outside the
      masks. Up to 60 photos, all pairs are matched. Beyond that, each is matched with the 5 that
      follow it by name and the 25 that look most alike. Photos share a focal length and one radial
      term if they agree in size and in EXIF's camera and lens, or without EXIF in size and folder.

    The scene's extent, which sets the step size of positions, is 3DGS's: 1.1 times the cameras'
    largest distance from their mean. Stray cameras beyond a twofold gap in distance do not count.

    Gaussians just before a camera smear over its image, so they are culled nearer than 4% of the
    view's median depth, or of the extent if that is less. A view without a depth culls at 1% of
    the extent, or at a fifth of the distance to its 8th nearest point if that is less.
    """

    def __init__(
        self,
        path: Path,
        options: DataOptions,
        sfm_folder: Path | None = None,
        progress: Tracker = untracked,
    ) -> None:
        options.check()
        self.path, self.options = path, options
        self.device = choose_device(options.device)
        self.sfm_folder = sfm_folder
        self.scene = complete_scene(path, options, sfm_folder, progress)
        self._splits: dict[str, Regimes] = {}
        self.train = [int(index) for index in self.scene.train_indices]
        self.scored = [int(index) for index in self.scene.test_indices]
        if options.train_on_all:
            self.train, self.scored = sorted(self.train + self.scored), []
        self._require_views()
        self.regimes = self.split(options.score_grouping)
        if options.validation:
            self._hold_out_validation()
            self._require_views()
        self.frame, self.cameras = self._place_cameras()
        self.source = _source(path, options)
        self.photos = PhotoStore(self.scene.sources, options.cache_gb * 1e9, self.device)

    def as_started(self, saved: Mapping[str, Any]) -> Capture:
        """This capture, or a new one if the run with the `saved` settings read it otherwise."""
        options = self.options.as_started(saved)
        return self if options == self.options else Capture(self.path, options, self.sfm_folder)

    @property
    def notes(self) -> Sequence[str]:
        """What the user should be told about how the scene was read."""
        return self.scene.notes

    @property
    def background(self) -> float:
        return float(self.options.background == "white")

    def split(self, grouping: str) -> Regimes:
        if grouping not in self._splits:
            self._splits[grouping] = split_scene(self.scene, grouping)
        return self._splits[grouping]

    def by_regime(self, indices: list[int]) -> dict[str, list[int]]:
        """Sort views into the regimes that metrics use, nearest first, leaving out empty ones."""
        groups = {
            name: [index for index in indices if self.regimes.labels[index] == label]
            for label, name in enumerate(self.regimes.names)
        }
        return {name: views for name, views in groups.items() if views}

    def identity(self) -> dict[str, Any]:
        """What must stay the same for results to be continued or compared. Moving it is fine."""
        views = self.scene.views
        scene = fingerprint(
            self.scene.points,
            self.scene.poses.astype(np.float32),
            np.array([(view.name, view.is_test) for view in views]),
        )
        options = asdict(self.options)
        del options["device"], options["cache_gb"]
        # The fingerprint of the intrinsics tells the default size from the stored one.
        factor = self.options.downscale or 1
        options["downscale"] = int(factor) if factor == int(factor) else factor
        return {
            "scene": scene,
            **self._source_fingerprints,
            **options,
            "score_labels": self.labels_id(self.options.score_grouping),
        }

    @cached_property
    def _source_fingerprints(self) -> dict[str, str]:
        return source_fingerprints(self.scene.sources)

    def labels_id(self, grouping: str) -> str:
        """A grouping can name a file, whose contents may change under the same name."""
        regimes = self.split(grouping)
        return fingerprint(np.array(regimes.names)[regimes.labels])

    def _place_cameras(self) -> tuple[Frame, list[Camera]]:
        is_first = self.options.scene_rules == FIRST_SCENE_RULES
        poses, points = self.scene.poses, self.scene.points.astype(np.float64)
        frame = Frame.around(poses[self.train], points, keep_strays=is_first)
        room = np.full(len(poses), np.inf) if is_first else clearances(poses[:, :3, 3], points)
        views = zip(self.scene.views, room.tolist(), strict=True)
        return frame, [Camera.of(view, frame, self.device, clear) for view, clear in views]

    def _hold_out_validation(self) -> None:
        held_out: list[int] = []
        for views in self.by_regime(self.train).values():
            if len(views) > 1:
                views.sort(key=lambda index: self.scene.views[index].name)
                # Start mid-way, away from the test views, which start at the first name.
                held_out += views[min(len(views), _VALIDATION_EVERY) // 2 :: _VALIDATION_EVERY]
        self.scored = sorted(held_out)
        self.train = sorted(set(self.train) - set(held_out))

    def _require_views(self) -> None:
        if len(self.train) < 2 or not (self.scored or self.options.train_on_all):
            raise ValueError(
                f"{self.path} has too few cameras: {len(self.train)} to train on and "
                f"{len(self.scored)} to score, where at least 2 and 1 are needed"
            )


def _source(path: Path, options: DataOptions) -> dict[str, Any]:
    """What it takes, beside the settings, to read the scene again from any folder."""
    labels = Path(os.path.expanduser(options.score_grouping))
    return {
        "scene": str(path.expanduser().resolve()),
        "downscale": options.downscale,  # the settings have 1 for None
        **({"score_grouping": str(labels.resolve())} if os.path.isfile(labels) else {}),
    }


def choose_device(name: str) -> torch.device:
    known = re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name)
    require("device", name, known is not None, "auto, cpu, cuda or cuda:N")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise ValueError(f"device {name} is not available: torch finds {found} CUDA devices")
    return device
