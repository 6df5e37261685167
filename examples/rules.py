"""Draw each rule that needs only gradients: its direction for two, and its path on two bowls."""

import math
from pathlib import Path

import numpy as np
import torch
import tyro
from comparison import save
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from gradsurgery import ReconciledOptimizer, available_rules, make_rule, reconcile

GRADIENTS = torch.tensor([[1.6, 0.3], [-0.5, 0.6]])
# Two tilted bowls, the first much steeper.
CENTRES = torch.tensor([[-1.0, 0.0], [1.0, 0.0]])
CURVATURES = torch.tensor([[[6.0, 2.0], [2.0, 4.0]], [[1.0, -0.4], [-0.4, 0.8]]])
STARTS = [(-1.6, 1.5), (0.2, 1.6), (1.7, -1.2)]
COLORS = ("tab:blue", "tab:orange")
COLUMNS = 5


def objectives(points: Tensor) -> Tensor:
    """Both losses, (..., 2), at points (..., 2)."""
    offsets = points[..., None, :] - CENTRES
    return torch.einsum("...ki,kij,...kj->...k", offsets, CURVATURES, offsets) / 2


def pareto_set() -> Tensor:
    """Where some positive mix of the two losses is least."""
    share = torch.linspace(-7, 7, 100).sigmoid()
    mixes = torch.stack([share, 1 - share], dim=1)[..., None, None] * CURVATURES
    return torch.linalg.solve(mixes.sum(1), (mixes @ CENTRES[..., None]).sum(1))[..., 0]


def needs_losses(name: str) -> bool:
    """Such a rule has no direction of its own for two gradients."""
    rule = make_rule(name)
    return rule.minds_scaled_losses or rule.scopes == ("global",)


def descend(rule: str, start: tuple[float, float], steps: int) -> np.ndarray:
    point = torch.tensor(start, requires_grad=True)
    opt = ReconciledOptimizer(torch.optim.SGD([point], lr=0.04), rule=rule)
    path = [start]
    for _ in range(steps):
        opt.backward(objectives(point))
        opt.step()
        opt.zero_grad()
        path.append(point.tolist())
    return np.array(path)


def draw_direction(axes: Axes, rule: str) -> None:
    arrows = torch.cat([GRADIENTS, reconcile(GRADIENTS, rule)[None]]).numpy()
    style = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.022}
    axes.quiver([0] * 3, [0] * 3, *arrows.T, color=[*COLORS, "black"], **style)
    axes.set(xlim=(-0.8, 1.8), ylim=(-0.5, 2.1), aspect="equal")
    axes.set_title(rule, loc="left", fontweight="bold")
    axes.set_axis_off()


def draw_paths(axes: Axes, paths: list[np.ndarray]) -> None:
    x, y = torch.meshgrid(*[torch.linspace(-2, 2, 40)] * 2, indexing="xy")
    losses = objectives(torch.stack([x, y], dim=-1))
    for loss, color in zip(losses.unbind(-1), COLORS, strict=True):
        levels = [share * loss.max().item() for share in (0.003, 0.03, 0.15)]
        axes.contour(x, y, loss, levels, colors=color, linewidths=0.6)
    axes.plot(*pareto_set().T, color="tab:green", linewidth=4, alpha=0.5)
    for path in paths:
        axes.plot(*path.T, color="black", linewidth=1, marker="o", markersize=4, markevery=[-1])
    axes.set(xlim=(-2, 2), ylim=(-2, 2), xticks=[], yticks=[], aspect="equal")


def main(steps: int = 150, out: Path = Path("results/rules.png"), dpi: int = 110) -> dict:
    drawn = [rule for rule in available_rules() if not needs_losses(rule)]
    paths = {rule: [descend(rule, start, steps) for start in STARTS] for rule in drawn}
    rows = math.ceil(len(paths) / COLUMNS)
    figure = Figure(figsize=(2.8 * COLUMNS, 1.75 * rows + 0.4), layout="constrained")
    figure.suptitle(
        "Left: two gradients and the rule's result (black).    "
        "Right: descent from three starts; dots mark the ends, green the Pareto set."
    )
    for number, rule in enumerate(paths):
        draw_direction(figure.add_subplot(rows, 2 * COLUMNS, 2 * number + 1), rule)
        draw_paths(figure.add_subplot(rows, 2 * COLUMNS, 2 * number + 2), paths[rule])
    save(figure, out, dpi)
    return paths


if __name__ == "__main__":
    tyro.cli(main)
