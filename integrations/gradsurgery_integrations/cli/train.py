"""`gradsurgery train`."""

import argparse
import shlex
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib import util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from gradsurgery_integrations.cli.terminal import print_notes, print_table, progress_bar
from gradsurgery_integrations.cli.torchrun import rank_and_size
from gradsurgery_integrations.cli.view import Address
from gradsurgery_integrations.runs.report.tables import file_score, score_table
from gradsurgery_integrations.training.recipes import RECIPES, Recipe, named_recipe
from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings

if TYPE_CHECKING:
    from viser import ViserServer

    from gradsurgery_integrations.training.run import Run


@dataclass
class TrainCommand:
    """Train Gaussian splats. Writes splats.ply, splats.spz, metrics.json and report.html."""

    scene: tyro.conf.Positional[Path]
    """A COLMAP or transforms.json scene, or a folder of photos without poses."""
    out: Path
    """Folder for the results."""
    recipe: Annotated[str, tyro.conf.arg(metavar="{" + ",".join(RECIPES) + "}")] = "default"
    """The set of defaults that the method options override."""
    seed: int = 0
    """Seed of the order of views and of densification."""
    start_from: Path | None = None
    """A run's folder or a 3DGS PLY whose Gaussians are trained on, for more renders or photos."""
    resume: tyro.conf.FlagCreatePairsOff[bool] = False
    """Continue from the checkpoint in OUT, if there is one. Give the same flags as before."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace the results in OUT."""
    evaluations: int = 8
    """How many times to score the held-out views during the run."""
    tensorboard: tyro.conf.FlagCreatePairsOff[bool] = False
    """Log each evaluation to OUT/tensorboard."""
    view: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show the model in the browser while it trains."""
    address: Address = field(default_factory=Address)
    method: Recipe = RECIPES["default"]
    budget: Budget = field(default_factory=Budget)
    data: DataOptions = field(default_factory=DataOptions)

    @classmethod
    def defaults(cls, arguments: list[str]) -> "TrainCommand":
        """Read --recipe first, because it sets the defaults of other flags."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--recipe", nargs="?", default="default", const="default")
        name = parser.parse_known_args(arguments)[0].recipe
        required: Any = tyro.MISSING
        method, ranks = named_recipe(name), rank_and_size()[1]
        if method.views < ranks:
            method = replace(method, views_per_step=ranks)
        return cls(required, required, recipe=name, method=method)

    def run(self) -> None:
        if self.resume and self.overwrite:
            raise ValueError("--resume and --overwrite contradict each other: pass one of them")
        if self.tensorboard and util.find_spec("tensorboard") is None:
            raise ValueError("--tensorboard needs TensorBoard: run `pip install tensorboard`")
        from gradsurgery_integrations.runs import folder
        from gradsurgery_integrations.runs.exports import SPZ
        from gradsurgery_integrations.runs.lock import locked

        settings = Settings(self.method, self.budget, self.seed)
        settings.check()  # before structure from motion, which can take an hour
        with self.address.serve() if self.view else nullcontext() as server, locked(self.out):
            metrics = self._train(settings, server)
        if metrics["psnr"] is None:
            print("No photo was held out, so nothing is scored.")
        else:
            print_table(score_table(metrics))
        print(f"{metrics['gaussians']:,} Gaussians, {metrics['seconds']:.1f} s of training.")
        for name, scores in metrics["plys"].items():
            score = file_score(scores)
            print(f"Splats: {self.out / name}" + (score and f" ({score})"))
        if "spz" in metrics:
            print(f"To share: {self.out / SPZ}")
        print(f"Report: {self.out / folder.REPORT}")
        print(f"To look at it: gradsurgery view {shlex.quote(str(self.out))}")
        if any(origin := metrics["ply_origin"]):
            print(f"The scene is georeferenced: add {origin} to the splats for its coordinates.")

    def _train(self, settings: Settings, server: "ViserServer | None") -> dict[str, Any]:
        from gradsurgery_integrations.runs import folder

        existing: folder.Existing = (
            "resume" if self.resume else "overwrite" if self.overwrite else "refuse"
        )
        folder.check_folder(self.out, existing)
        saved = folder.saved_settings(self.out) if self.resume else None
        if self.resume and saved is None:
            print(f"No checkpoint in {self.out} yet: starting from the beginning.")
        pinned = self._fit_to_ranks(saved)
        run = self._new_run(settings, self.data if saved is None else self.data.as_started(saved))
        run.pinned |= pinned
        capture, viewer = run.trainer.capture, None
        if server is not None:
            from gradsurgery_integrations.runs.viewer.server import url_of
            from gradsurgery_integrations.runs.viewer.viewer import Viewer

            viewer = Viewer(server, capture)
            print(f"Viewer: {url_of(server)} (until training ends)")
        ranks = rank_and_size()[1]
        where = capture.device if ranks == 1 else f"{ranks} {capture.device.type} ranks"
        print(
            f"Training on {len(capture.train)} views on {where}, "
            f"with at most {run.identity['max_gaussians']:,} Gaussians.",
            flush=True,
        )
        with progress_bar(self.recipe, self.budget.renders, "renders") as on_renders:

            def on_step(renders: int) -> None:
                on_renders(renders)
                if viewer is not None:
                    viewer.between_steps(run.trainer)

            return folder.train_to_folder(
                run, self.out, existing=existing, tensorboard=self.tensorboard, on_step=on_step
            )

    def _fit_to_ranks(self, saved: dict[str, Any] | None) -> dict[str, Any]:
        """Refuse idle ranks. Return what the run must keep if it is resumed on other ranks."""
        ranks = rank_and_size()[1]
        views = self.method.views
        if views < ranks:
            raise ValueError(
                f"--views-per-step {views} leaves some of the {ranks} ranks without a view: "
                "raise it, leave it out, or start fewer ranks"
            )
        if saved is not None:
            if (started := saved.get("views_per_step", ranks)) < ranks:
                raise ValueError(
                    f"{self.out} was started with --views-per-step {started}, which leaves some "
                    f"of the {ranks} ranks without a view: resume it on at most {started}"
                )
        elif named_recipe(self.recipe).views < views == ranks:
            print(f"Rendering {views} views per step, one on each rank (--views-per-step {views}).")
            return {"views_per_step": views}
        return {}

    def _new_run(self, settings: Settings, data: DataOptions) -> "Run":
        from gradsurgery_integrations.runs.opening import warn_unless_alike
        from gradsurgery_integrations.runs.splat_reading import read_splats, trained_ply
        from gradsurgery_integrations.runs.starting import starting_from
        from gradsurgery_integrations.training.capture import Capture
        from gradsurgery_integrations.training.ranks.roles import LeadingRun
        from gradsurgery_integrations.training.ranks.team import joined_team
        from gradsurgery_integrations.training.run import Run

        team = joined_team() if rank_and_size()[1] > 1 else None
        if team is not None:
            data = replace(data, device=team.own_device(data.device))
        ply = self.start_from and trained_ply(self.start_from.expanduser())
        file = ply and read_splats(ply)  # before structure from motion
        capture = Capture(self.scene, data, self.out / "sfm", progress_bar)
        print_notes(capture.notes)
        if ply and file:
            settings = starting_from(file, ply, capture, settings)
        options: dict[str, Any] = {"evaluations": self.evaluations, "diagnose": True}
        if team is None:
            run = Run(capture, settings, **options)
        else:
            run = LeadingRun(capture, settings, team, **options)
        if ply:
            warn_unless_alike(run.trainer, ply)
        return run
