"""A physics-informed network for the Helmholtz equation Δu + u = f on [-1, 1]², zero at the edge.

The residual's gradient is far longer than the boundary's, so their sum neglects the boundary.
Compares `config` with that sum, and with a sum whose boundary weight has been tuned.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tyro
from comparison import Training, compare, tuned
from torch import Tensor, nn

from gradsurgery import ReconciledOptimizer

# With the values that --tune finds among the CHOICES.
RECIPES = {
    "sum": {"rule": "sum", "lr": 1e-2},
    "tuned boundary weight": {"rule": "weighted", "weights": (1, 100), "lr": 3e-2},
    "config": {"rule": "config", "lr": 3e-2},
    "config, refresh_every=10": {"rule": "config", "refresh_every": 10, "lr": 3e-2},
}
CHOICES = {"lr": (3e-3, 1e-2, 3e-2, 1e-1), "weights": ((1, 10), (1, 100), (1, 1000))}
FREQUENCIES = torch.pi * torch.tensor([1.0, 2.0])
POINTS = {
    "validation": 2 * torch.rand(1000, 2, generator=torch.Generator().manual_seed(0)) - 1,
    "test": torch.cartesian_prod(*[torch.linspace(-1, 1, 64)] * 2),
}


def exact(points: Tensor) -> Tensor:
    return (FREQUENCIES * points).sin().prod(1, keepdim=True)


def losses_of(network: Callable[[Tensor], Tensor], count: int = 128) -> dict[str, Tensor]:
    inside = (2 * torch.rand(count, 2) - 1).requires_grad_()
    u = network(inside)
    (slopes,) = torch.autograd.grad(u.sum(), inside, create_graph=True)
    laplacian = sum(
        torch.autograd.grad(slopes[:, axis].sum(), inside, create_graph=True)[0][:, axis, None]
        for axis in range(2)
    )
    source = (1 - FREQUENCIES.square().sum()) * exact(inside.detach())
    edge = 2 * torch.rand(count, 2) - 1
    edge /= edge.abs().amax(1, keepdim=True)
    return {
        "residual": (laplacian + u - source).square().mean(),
        "boundary": network(edge).square().mean(),
    }


def setup(lr: float, **surgery: Any) -> Training:
    hidden = [layer for size in (2, 50, 50) for layer in (nn.Linear(size, 50), nn.Tanh())]
    network = nn.Sequential(*hidden, nn.Linear(50, 1))
    opt = ReconciledOptimizer(torch.optim.Adam(network.parameters(), lr), **surgery)

    def error(split: str) -> float:
        wanted = exact(POINTS[split])
        return float((network(POINTS[split]) - wanted).norm() / wanted.norm())

    return Training(opt, lambda: opt.backward(losses_of(network)), error)


def main(
    steps: int = 2000, seeds: int = 5, tune: bool = False, out: Path = Path("results/pinn.png")
) -> dict:
    recipes = {n: tuned(setup, r, CHOICES, steps) if tune else r for n, r in RECIPES.items()}
    return compare(setup, recipes, seeds, steps, "Relative L2 error", out)


if __name__ == "__main__":
    torch.set_num_threads(1)  # More only slow so small a network down.
    tyro.cli(main)
