"""`gradsurgery eval`."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import tyro

from gradsurgery_integrations.cli.terminal import print_notes, print_table
from gradsurgery_integrations.runs.open_options import OpenOptions
from gradsurgery_integrations.runs.report.tables import PUBLISHED_NOTE, published_table, score_table

if TYPE_CHECKING:
    from gradsurgery_integrations.training.perceptual import Lpips


@dataclass
class EvalCommand:
    """Score a model on its held-out views, by regime. Writes nothing."""

    model: tyro.conf.Positional[Path]
    """A run's folder, or a 3DGS PLY."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print the scores in the layout of metrics.json."""
    lpips: Literal["auto", "vgg", "alex", "vgg-3dgs", "none"] = "auto"
    """The network of LPIPS. auto is vgg where the lpips extra is installed. vgg-3dgs scales the
    images as the 3DGS code does, for comparing with papers that use it."""
    source: OpenOptions = field(default_factory=OpenOptions)

    def run(self) -> None:
        from gradsurgery_integrations.runs.opening import open_model
        from gradsurgery_integrations.training.evaluation import score_model
        from gradsurgery_integrations.training.run import METRICS_VERSION

        trainer = open_model(self.model, self.source)
        capture, model = trainer.capture, trainer.backbone
        if not capture.scored:
            raise ValueError(f"{self.model} was trained on every photo, so none is left to score")
        lpips = self._lpips()
        scores = score_model(capture, model, expose=trainer.expose, lpips=lpips)
        metrics = {"version": METRICS_VERSION, **scores, "gaussians": model.gaussians}
        if lpips is not None:
            metrics["lpips_network"] = lpips.network
        if self.json:
            print(json.dumps(metrics, indent=2))
        else:
            print_table(score_table(metrics))
            print()
            print_table(published_table(metrics))
            print(PUBLISHED_NOTE)

    def _lpips(self) -> "Lpips | None":
        from gradsurgery_integrations.training.perceptual import Lpips

        if self.lpips != "auto":
            return None if self.lpips == "none" else Lpips(self.lpips)
        try:
            return Lpips("vgg")
        except ValueError as error:
            print_notes([f"{error}. Going on without it."], sys.stderr)
            return None
