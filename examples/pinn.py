"""A physics-informed network for u'' = f on [-1, 1], with u = 0 at both ends.

The residual's gradient is far larger than the boundary's. Plots the error against the exact
solution under a few rules, beside the plain sum and a sum with a heavier boundary.
"""

from pathlib import Path

import numpy as np
import torch
import tyro
from comparison import draw_curves, save, spread
from matplotlib.figure import Figure
from torch import Tensor, nn

from gradsurgery import ReconciledOptimizer

RECIPES = {
    "sum": {"rule": "sum"},
    "boundary weighted 100": {"rule": "weighted", "weights": {"residual": 1, "boundary": 100}},
    "symmetric": {"rule": "symmetric"},
    "config": {"rule": "config"},
}
FREQUENCY = 2 * torch.pi
GRID = torch.linspace(-1, 1, 201)[:, None]
EXACT = (FREQUENCY * GRID).sin()


def losses_of(network: nn.Module) -> dict[str, Tensor]:
    x = (2 * torch.rand(128, 1) - 1).requires_grad_()
    (slope,) = torch.autograd.grad(network(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    source = -(FREQUENCY**2) * (FREQUENCY * x.detach()).sin()
    return {
        "residual": (curvature - source).square().mean(),
        "boundary": network(GRID[[0, -1]]).square().mean(),
    }


def train(recipe: dict, seed: int, checks: np.ndarray) -> np.ndarray:
    """The solution on `GRID` at each of the steps in `checks`."""
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    opt = ReconciledOptimizer(torch.optim.Adam(network.parameters(), lr=1e-2), **recipe)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, checks[-1])
    solutions = []
    for step in range(1, checks[-1] + 1):
        opt.backward(losses_of(network))
        opt.step()
        opt.zero_grad()
        schedule.step()
        if step in checks:
            solutions.append(network(GRID).detach()[:, 0])
    return torch.stack(solutions).numpy()


def main(steps: int = 1000, seeds: int = 5, out: Path = Path("results/pinn.png")) -> dict:
    checks, exact = np.unique(np.linspace(1, steps, 30, dtype=int)), EXACT[:, 0].numpy()
    misses = {
        name: np.array([train(recipe, seed, checks) for seed in range(seeds)]) - exact
        for name, recipe in RECIPES.items()
    }
    errors = {
        name: np.linalg.norm(miss, axis=-1) / np.linalg.norm(exact) for name, miss in misses.items()
    }
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    history, final = figure.subplots(1, 2)
    draw_curves(history, checks, errors)
    history.set_title(f"Relative L2 error: median and range over {seeds} seeds")
    history.legend()
    final.set(title="Final error of the first seed", xlabel="x", ylabel="u - exact")
    for name, miss in misses.items():
        final.plot(GRID[:, 0], miss[0, -1])
        print(f"{name:24}{spread(errors[name][:, -1])}")
    save(figure, out)
    return errors


if __name__ == "__main__":
    tyro.cli(main)
