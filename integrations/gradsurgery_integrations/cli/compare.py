"""`gradsurgery compare`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import tyro

from gradsurgery_integrations.cli.terminal import print_notes, print_table, progress_bar
from gradsurgery_integrations.runs.comparison.variants import PRESETS, parse_variant
from gradsurgery_integrations.runs.report import tables
from gradsurgery_integrations.training.recipes import require
from gradsurgery_integrations.training.settings import Budget, DataOptions


@dataclass
class CompareCommand:
    """Train recipes over seeds and test the differences. Run it again to go on where it stopped.

    A variant is RECIPE or RECIPE:NAME=VALUE,... A name is any recipe flag, backbone, renders,
    max_gaussians, rule.OPTION, or budget, which is a factor on the renders.

    Finished runs are kept under a hash of their settings and the scene, but not of the code: use a
    new folder after changing that. Several jobs share the device, which inflates their seconds.
    """

    scene: tyro.conf.Positional[Path]
    """A COLMAP or transforms.json scene, or a folder of photos without poses."""
    out: Path | None = None
    """Folder for the results. None is results/compare-SCENE."""
    preset: Annotated[str | None, tyro.conf.arg(metavar="{" + ",".join(PRESETS) + "}")] = None
    """A named list of variants. It is main unless --recipes is given."""
    recipes: tuple[str, ...] = ()
    """Variants, such as `vanilla default:lr_scale=2,rule=cagrad,rule.c=0.4`. They come before
    the preset's, and all are tested against the first."""
    seeds: int = 3
    """Runs per variant, with seeds from 0."""
    jobs: int = 1
    """Worker processes. They share the cores and the GPU."""
    budget: Budget = field(default_factory=Budget)
    data: DataOptions = field(default_factory=DataOptions)

    def run(self) -> None:
        variants = {text: parse_variant(text, self.budget) for text in self._variant_names()}
        from gradsurgery_integrations.runs.comparison.study import compare
        from gradsurgery_integrations.runs.lock import locked
        from gradsurgery_integrations.training.capture import Capture

        for settings in variants.values():
            settings.check()  # before structure from motion, which can take an hour
        out = self.out or Path("results") / f"compare-{self.scene.resolve().name}"
        with locked(out):
            capture = Capture(self.scene, self.data, out / "sfm", progress_bar)
            print_notes(capture.notes)
            with progress_bar("compare", self.seeds * len(variants), "runs") as on_run:
                comparison, page = compare(
                    capture, variants, out, seeds=self.seeds, jobs=self.jobs, on_run=on_run
                )
        for metric in ("ssim", "psnr"):
            if published := tables.published_comparison_table(comparison, metric):
                print_table(published)
                print(f"{tables.PUBLISHED_NOTE}\n" if metric == "psnr" else "")
        for metric in ("ssim", "psnr"):
            print_table(tables.comparison_table(comparison, metric))
            print()
        if len(variants) > 1:
            print_table(tables.difference_table(comparison, "psnr"))
            print(tables.noise_note(comparison))
        print(f"Figures: {page.with_suffix('.json')}\nReport: {page}")

    def _variant_names(self) -> tuple[str, ...]:
        if self.preset is None:
            return self.recipes or PRESETS["main"]
        require("preset", self.preset, self.preset in PRESETS, "one of " + ", ".join(PRESETS))
        return self.recipes + PRESETS[self.preset]
