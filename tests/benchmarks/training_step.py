"""Time per rendered view of the whole training loop, and its growth with pixels and Gaussians.

    python tests/benchmarks/training_step.py [--device cuda] [--recipe crossgrad] [--cases base]

The model is the demo city's, densified to the given count by the trainer itself. The timed steps
use every harmonic and include sampling, loss, reconciling, Adam, statistics and refinement.
"""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import tyro

from gradsurgery_integrations.city import write_city
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.recipes import named_recipe
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings

Case = Literal["base", "pixels", "gaussians"]
CASES = {"base": (160, 112, 25_000), "pixels": (506, 354, 25_000), "gaussians": (160, 112, 250_000)}


@dataclass
class Benchmark:
    device: str = "cpu"
    recipe: str = "default"
    cases: tuple[Case, ...] = ("base", "pixels", "gaussians")
    renders: int = 200
    """Views to time in each case."""
    cities: Path | None = None
    """Keep the generated cities here, to spare making them next time."""

    def measure(self, folder, width, height, gaussians):
        scene = folder / f"{width}x{height}"
        if not scene.exists():
            write_city(scene, width=width, height=height)
        capture = Capture(scene, DataOptions(device=self.device))
        budget = Budget(renders=10_000, max_gaussians=gaussians)
        run = Run(capture, Settings(named_recipe(self.recipe), budget))
        run.warm_up()
        trainer = run.trainer
        grow_to_cap(trainer, gaussians)
        renders, seconds = trainer.renders, trainer.seconds
        trainer.train_until(renders + self.renders)
        return 1e3 * (trainer.seconds - seconds) / (trainer.renders - renders), trainer

    def run(self):
        print(f"{'image':>9} {'Gaussians':>10} {'ms/view':>8} {'growth':>7}")
        times = []
        with tempfile.TemporaryDirectory() as scratch:
            for width, height, gaussians in map(CASES.get, self.cases):
                time, trainer = self.measure(self.cities or Path(scratch), width, height, gaussians)
                times.append(time)
                size, count = f"{width}x{height}", trainer.backbone.gaussians
                print(f"{size:>9} {count:>10,} {time:>8.2f} {time / times[0]:>6.1f}x", flush=True)


def grow_to_cap(trainer, gaussians):
    """Skip ahead to where all harmonics are in use, and let whatever is seen densify."""
    trainer.steps = trainer.schedule.scaled(3_000)
    stock = trainer.backbone.strategy
    trainer.train_until(100)
    every_ten_steps = replace(trainer.schedule, renders=200, views_per_step=1)
    trainer.backbone.strategy = replace(stock, schedule=every_ten_steps, min_gradient=0.0)
    while trainer.backbone.gaussians < 0.99 * gaussians and trainer.renders < 1_000:
        trainer.train_until(trainer.renders + 10)
    trainer.backbone.strategy = stock


if __name__ == "__main__":
    tyro.cli(Benchmark).run()
