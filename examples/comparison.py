"""Curves of several recipes over several seeds, for the multi-task and PINN examples."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def draw_curves(axes: Axes, steps: np.ndarray, curves: Mapping[str, np.ndarray]) -> None:
    """Each recipe's (seeds, steps) values as their median, in a band from worst to best seed."""
    for recipe, values in curves.items():
        (line,) = axes.plot(steps, np.median(values, axis=0), label=recipe)
        axes.fill_between(steps, values.min(0), values.max(0), color=line.get_color(), alpha=0.15)
    axes.set(xlabel="step", yscale="log")


def spread(values: np.ndarray) -> str:
    return f"{np.median(values):.2g} ({values.min():.2g} to {values.max():.2g})"


def save(figure: Figure, path: Path, dpi: int = 110) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=dpi)
    print(f"Wrote {path}")
