"""Three tasks on one trunk, one of them with a loss 900 times too large.

Plots each task's test loss under a few rules, beside the plain sum and the sum with that loss
scaled back by hand.
"""

from pathlib import Path

import numpy as np
import torch
import tyro
from comparison import draw_curves, save, spread
from matplotlib.figure import Figure
from toy_tasks import HEIGHT_UNIT, MultiTaskNet, sample_points

from gradsurgery import ReconciledOptimizer

RECIPES = {
    "sum": {"rule": "sum"},
    "weights set by hand": {
        "rule": "weighted",
        "weights": {"height": HEIGHT_UNIT**-2, "ripple": 1, "tile": 1},
    },
    "pcgrad": {"rule": "pcgrad"},
    "imtl_g": {"rule": "imtl_g"},
}


def train(recipe: dict, seed: int, checks: np.ndarray) -> list[list[float]]:
    """Each task's test loss at each of the steps in `checks`."""
    torch.manual_seed(seed)
    model = MultiTaskNet()
    opt = ReconciledOptimizer(torch.optim.Adam(model.parameters(), lr=1e-2), **recipe)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, checks[-1])
    test_points, history = sample_points(2000, seed=1000), []
    for step, points in enumerate(sample_points(checks[-1] * 128, seed).split(128), start=1):
        # The trunk gets the reconciled gradient, and each head that of its own task.
        opt.backward(model(points))
        opt.step()
        opt.zero_grad()
        schedule.step()
        if step in checks:
            with torch.no_grad():
                history.append([loss.item() for loss in model(test_points).values()])
    return history


def main(steps: int = 600, seeds: int = 3, out: Path = Path("results/multi_task.png")) -> dict:
    checks = np.unique(np.linspace(1, steps, 30, dtype=int))
    losses = {
        name: np.array([train(recipe, seed, checks) for seed in range(seeds)])
        for name, recipe in RECIPES.items()
    }
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    figure.suptitle(f"Test loss: median and range over {seeds} seeds")
    for column, task in enumerate(MultiTaskNet().heads):
        axes = figure.add_subplot(1, 3, column + 1, title=task)
        draw_curves(axes, checks, {name: each[..., column] for name, each in losses.items()})
        for name, each in losses.items():
            print(f"{task:8}{name:22}{spread(each[:, -1, column])}")
    figure.axes[0].legend()
    save(figure, out)
    return losses


if __name__ == "__main__":
    tyro.cli(main)
