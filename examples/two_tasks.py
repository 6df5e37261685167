"""The two-task problem of CAGrad (arXiv:2110.14048), whose narrow valleys can trap a descent.

The five starts, the first loss's scale and the steps are those of FAMO's code (arXiv:2306.03792).
"""

from pathlib import Path

import numpy as np
import torch
import tyro
from comparison import save
from matplotlib.figure import Figure
from torch import Tensor

from gradsurgery import make_rule, reconcile

RULES = ("mean", "mgda", "pcgrad", "cagrad", "nash_mtl")
STARTS = torch.tensor([[-8.5, 7.5], [0.0, 0.0], [9.0, 9.0], [-7.5, -0.5], [9.0, -1.0]])
SCALES = torch.tensor([0.1, 1.0])
SIDES = torch.tensor([1.0, -1.0])


def objectives(points: Tensor) -> Tensor:
    """Both losses, (..., 2), at points (..., 2): a valley each above y = 0, a bowl each below."""
    x, y = points.split(1, dim=-1)
    valleys = (x / 2 + SIDES * (3.5 - y.tanh())).abs().clamp(min=5e-6).log() + 6
    bowls = (x - 7 * SIDES).square() / 10 + (y + 8).square() / 100 - 20
    blend = (y / 2).tanh()
    return SCALES * (valleys * blend.clamp(min=0) + bowls * (-blend).clamp(min=0))


def pareto_front() -> Tensor:
    """The losses that no point of the bowls betters in both, by rising first loss."""
    grid = torch.cartesian_prod(torch.linspace(-7, 7, 701), torch.linspace(-9, -8, 21))
    losses = objectives(grid)
    losses = losses[losses[:, 0].argsort()]
    return losses[losses[:, 1] == losses[:, 1].cummin(0).values]


def descend(steps: int, lr: float) -> Tensor:
    """The paths, (steps + 1, rules, starts, 2). With one row each, all starts move at once."""
    points = STARTS.repeat(len(RULES), 1, 1).requires_grad_()
    adam, rules = torch.optim.Adam([points], lr), [make_rule(name) for name in RULES]
    paths = [points.detach().clone()]
    for _ in range(steps):
        losses = objectives(points).sum((0, 1))
        pulls = [torch.autograd.grad(loss, points, retain_graph=True)[0] for loss in losses]
        pairs = zip(torch.stack(pulls, dim=1), rules, strict=True)
        points.grad = torch.stack([reconcile(pair, rule, scope="row") for pair, rule in pairs])
        adam.step()
        paths.append(points.detach().clone())
    return torch.stack(paths)


def main(steps: int = 50_000, lr: float = 1e-3, out: Path = Path("results/two_tasks.png")) -> dict:
    losses, front = objectives(descend(steps, lr)), pareto_front()
    figure = Figure(figsize=(2.8 * len(RULES), 3), layout="constrained")
    gaps = {}
    for number, rule in enumerate(RULES):
        axes = figure.add_subplot(1, len(RULES), number + 1, title=rule, xlabel="first loss")
        axes.plot(*front.T, color="lightgrey", linewidth=6)
        axes.plot(*losses[:, number].permute(2, 0, 1), marker="o", markevery=[-1])
        # By how much some point of the front is better in both losses, at their own scales.
        gap = ((losses[-1, number, :, None] - front) / SCALES).amin(2).amax(1).clamp(min=0)
        gaps[rule] = gap.numpy()
        print(f"{rule:10}gap to the Pareto front, by start: {np.round(gaps[rule], 2)}")
    figure.axes[0].set_ylabel("second loss")
    save(figure, out)
    return gaps


if __name__ == "__main__":
    torch.set_num_threads(1)
    tyro.cli(main)
