"""Eight regression tasks on one trunk, in units up to 100 times apart.

Compares the sum, a loss rule, and surgery on every parameter, at the features and with reused
weights, by error and by seconds. Weights that undo the units show what there is to gain.
"""

from pathlib import Path
from typing import Any

import torch
import tyro
from comparison import Training, compare, tuned
from torch import Tensor, nn

from gradsurgery import ReconciledOptimizer

INPUTS, WIDTH, BATCH = 6, 128, 256
UNITS = torch.logspace(0, 2, 8)
# With the values that --tune finds among the CHOICES.
RECIPES = {
    "sum": {"rule": "sum", "lr": 1e-2},
    "units undone by hand": {"rule": "weighted", "weights": (UNITS**-2).tolist(), "lr": 3e-2},
    "geometric": {"rule": "geometric", "lr": 3e-2},
    "imtl_g": {"rule": "imtl_g", "lr": 1e-2},
    "imtl_g, features": {"rule": "imtl_g", "at_features": True, "lr": 3e-2},
    "imtl_g, refresh_every=10": {"rule": "imtl_g", "refresh_every": 10, "lr": 1e-2},
}
CHOICES = {"lr": (3e-3, 1e-2, 3e-2, 1e-1)}


def make_data() -> dict[str, tuple[Tensor, Tensor]]:
    """Each target is its own mix of the same 24 waves, with noise, at a variance of about one."""
    generator = torch.Generator().manual_seed(0)
    inputs = 2 * torch.rand(12_000, INPUTS, generator=generator) - 1
    waves = (inputs @ torch.randn(INPUTS, 24, generator=generator) + torch.arange(24)).sin()
    targets = waves @ torch.randn(24, len(UNITS), generator=generator)
    targets = (targets - targets.mean(0)) / targets.std(0)
    targets += 0.05 * torch.randn(targets.shape, generator=generator)
    splits = {"train": slice(8000), "validation": slice(8000, 10_000), "test": slice(10_000, None)}
    return {name: (inputs[rows], targets[rows]) for name, rows in splits.items()}


def setup(lr: float, at_features: bool = False, **surgery: Any) -> Training:
    data = make_data()
    layers = [(nn.Linear(size, WIDTH), nn.SiLU()) for size in (INPUTS, WIDTH, WIDTH)]
    trunk = nn.Sequential(*(layer for pair in layers for layer in pair))
    heads = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in UNITS)
    adam = torch.optim.Adam([*trunk.parameters(), *heads.parameters()], lr, fused=True)
    opt = ReconciledOptimizer(adam, **surgery)

    def errors(features: Tensor, targets: Tensor) -> list[Tensor]:
        pairs = zip(heads, targets.split(1, dim=1), strict=True)
        return [nn.functional.mse_loss(head(features), target) for head, target in pairs]

    def backward() -> None:
        inputs, targets = data["train"]
        rows = torch.randint(len(inputs), (BATCH,))
        features = trunk(inputs[rows])
        pairs = zip(errors(features, targets[rows]), UNITS.tolist(), strict=True)
        losses = [error * unit**2 for error, unit in pairs]
        opt.backward(losses, features=features if at_features else None)

    def error(split: str) -> float:
        inputs, targets = data[split]
        return float(torch.stack(errors(trunk(inputs), targets)).mean())

    return Training(opt, backward, error)


def main(
    steps: int = 1000,
    seeds: int = 5,
    tune: bool = False,
    out: Path = Path("results/multi_task.png"),
) -> dict:
    recipes = {n: tuned(setup, r, CHOICES, steps) if tune else r for n, r in RECIPES.items()}
    return compare(setup, recipes, seeds, steps, "Mean normalised squared error", out)


if __name__ == "__main__":
    torch.set_num_threads(1)  # More only slow so small a network down.
    tyro.cli(main)
