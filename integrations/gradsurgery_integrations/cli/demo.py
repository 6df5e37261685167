"""`gradsurgery demo`."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradsurgery_integrations.cli.terminal import print_table, progress_bar
from gradsurgery_integrations.runs.comparison.variants import parse_variant
from gradsurgery_integrations.runs.lock import LOCK, locked
from gradsurgery_integrations.runs.storage import write_json
from gradsurgery_integrations.training.settings import Budget, DataOptions

if TYPE_CHECKING:
    from gradsurgery_integrations.training.run import Run

_CONTENDERS = {
    "One-view 3DGS": ("vanilla", "vanilla"),
    "CrossGrad-GS": ("crossgrad", "crossgrad"),
    "gradsurgery default": ("default", "default"),
}


@dataclass
class DemoCommand:
    """Build a small aerial and street city, train one-view 3DGS and ours, and show both."""

    out: Path | None = None
    """A new or empty folder. None is results/demo, then results/demo-2, and so on."""
    renders: int = 2000
    """Training views that each recipe may render."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes a GPU if there is one."""

    def run(self) -> None:
        out = self._folder()
        budget = Budget(renders=self.renders, max_gaussians=30_000)
        parse_variant("default", budget).check()
        with locked(out):
            if any(path.name != LOCK for path in out.iterdir()):
                raise FileExistsError(f"{out} is not empty: choose another --out, or leave it out")
            self._train_and_show(out, budget)

    def _train_and_show(self, out: Path, budget: Budget) -> None:
        from gradsurgery_integrations.city import write_city
        from gradsurgery_integrations.runs.exports import write_model
        from gradsurgery_integrations.training.capture import Capture, choose_device
        from gradsurgery_integrations.training.run import Run

        choose_device(self.device)
        print(f"Building the city in {out}. The first run also compiles kernels.", flush=True)
        write_city(out / "city")
        capture = Capture(out / "city", DataOptions(device=self.device))
        runs, scores = {}, {}
        for title, (variant, folder) in _CONTENDERS.items():
            run = runs[title] = Run(capture, parse_variant(variant, budget))
            with progress_bar(title, self.renders, "renders") as on_step:
                metrics = scores[title] = run.finish(on_step)
            metrics |= write_model(run.trainer, out / folder)
            write_json(out / folder / "metrics.json", metrics)
            regimes = (f"{name} {group['psnr']:.2f}" for name, group in metrics["groups"].items())
            print(f"{title}: {', '.join(regimes)} dB", flush=True)
        _print_summary(scores)
        _write_picture(runs, out / "demo.png")
        print(f"Picture: {out / 'demo.png'}")

    def _folder(self) -> Path:
        names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
        return self.out or next(path for n in names if not (path := Path("results", n)).exists())


def _print_summary(scores: dict[str, dict[str, Any]]) -> None:
    rows = [["PSNR", *next(iter(scores.values()))["groups"], "mean", "Seconds"]]
    for title, metrics in scores.items():
        columns = [*metrics["groups"].values(), metrics["regime_mean"]]
        rows.append([title, *(f"{c['psnr']:.2f}" for c in columns), f"{metrics['seconds']:.0f}"])
    print()
    print_table(rows)
    stock, paper, ours = (metrics["regime_mean"]["psnr"] for metrics in scores.values())
    print(
        f"\nAgainst one-view 3DGS, on the mean and with one seed: {paper - stock:+.2f} dB from "
        f"the paper's surgery on near and far views, and {ours - stock:+.2f} dB from our default's "
        "step size, gradients of one length, antialiasing and densification."
    )


def _write_picture(runs: dict[str, "Run"], path: Path) -> None:
    """Show the view of each regime on which the last run scores its median."""
    from gradsurgery_integrations.runs.report.charts import side_by_side
    from gradsurgery_integrations.training.evaluation import ranked_views, render_and_photo
    from gradsurgery_integrations.training.photos import to_image

    rows = []
    for group, views in ranked_views(list(runs.values())[-1].history[-1]).items():
        index, row = views[len(views) // 2]["index"], []
        for run in runs.values():
            render, photo = render_and_photo(run.trainer, index)
            score = run.history[-1]["groups"][group]["psnr"]
            row.append((to_image(render), f"{score:.1f} dB over {len(views)} {group} views"))
        rows.append([*row, (to_image(photo), f"a {group} test view")])
    side_by_side([*runs, "Ground truth"], rows).savefig(path, dpi=120)
