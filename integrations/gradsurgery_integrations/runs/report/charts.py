"""Figures for the pages and the demo."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL.Image import Image

# Names come from users: a dollar sign in one is not a formula.
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
Curves = Mapping[str, tuple[Sequence[float], Sequence[Sequence[float]]]]


@matplotlib.rc_context(_STYLE)
def psnr_curves(panels: Mapping[str, Curves]) -> Figure:
    """One panel per title. A curve is its renders and one row of PSNR per seed."""
    names = list(next(iter(panels.values())))
    legend_columns = 2 if max(map(len, names)) > 24 else 4
    height = 3.2 + 0.2 * -(-len(names) // legend_columns)
    figure = Figure(figsize=(9.5 if len(panels) > 1 else 4.75, height), layout="constrained")
    for axes, (title, curves) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        _draw_curves(axes, curves)
        axes.set(title=title, xlabel="Renders")
    figure.axes[0].set_ylabel("PSNR (dB)")
    lines = figure.axes[0].get_lines()
    figure.legend(lines, names, loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def _draw_curves(axes: Axes, curves: Curves) -> None:
    colors = ("C1", "C0", *(f"C{i}" for i in range(2, 10)))  # near is orange, as among the cameras
    styles = cycle((dashes, color) for dashes in ("-", "--", ":") for color in colors)
    for (renders, seeds), (dashes, color) in zip(curves.values(), styles, strict=False):
        values = np.array(seeds)
        axes.plot(renders, values.mean(axis=0), dashes, color=color, marker="o", markersize=3)
        axes.fill_between(renders, values.min(0), values.max(0), color=color, alpha=0.15, lw=0)
    axes.grid(alpha=0.25)


@matplotlib.rc_context(_STYLE)
def conflict_map(renders: Sequence[int], rates: Sequence[Mapping[str, float]]) -> Figure:
    """Conflict rate by tensor (rows) and by evaluation (columns), with each row's mean."""
    tensors = list(dict.fromkeys(name for point in reversed(rates) for name in point))
    grid = np.array([[point.get(name, np.nan) for point in rates] for name in tensors])
    figure = Figure(figsize=(4.75, max(3.4, 1 + 0.22 * len(tensors))), layout="constrained")
    axes = figure.subplots()
    shades = axes.imshow(grid, vmin=0, vmax=1, cmap="Oranges", aspect="auto")
    means = np.nanmean(grid, axis=1)
    labels = [f"{name} ({mean:.0%})" for name, mean in zip(tensors, means, strict=True)]
    axes.set_yticks(range(len(tensors)), labels)
    ticks = range(len(renders))[:: -max(1, len(renders) // 4)]
    axes.set_xticks(ticks, [str(renders[tick]) for tick in ticks])
    axes.set(title="Conflict rate (mean in brackets)", xlabel="Renders")
    figure.colorbar(shades, format=PercentFormatter(1))
    return figure


@matplotlib.rc_context(_STYLE)
def side_by_side(titles: Sequence[str], rows: Sequence[Sequence[tuple[Image, str]]]) -> Figure:
    """A grid of captioned pictures under column titles."""
    first = rows[0][0][0]
    size = (3 * len(titles), (3 * first.height / first.width + 0.25) * len(rows) + 0.3)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(rows), len(titles), squeeze=False)
    for axes, (image, caption) in zip(grid.flat, (c for row in rows for c in row), strict=True):
        axes.imshow(np.asarray(image), interpolation="lanczos")
        axes.set(xticks=[], yticks=[], xlabel=caption, frame_on=False)
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, fontweight="bold")
    return figure
