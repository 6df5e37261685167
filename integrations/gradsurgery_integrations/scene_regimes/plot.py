"""A picture of a capture's cameras, coloured by regime."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gradsurgery_integrations.cameras import Regimes
from gradsurgery_integrations.cameras.geometry.arrays import Floats, sample_indices
from gradsurgery_integrations.cameras.geometry.capture import read_capture
from gradsurgery_integrations.cameras.geometry.vertical import estimate_up, principal_axes

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MAX_DOTS = 5000
_MAX_SIGHT_LINES = 400


def plot_cameras(poses: Any, regimes: Regimes) -> Figure:
    """The cameras from above and from the side, with a short line where each looks."""
    capture = read_capture(poses)
    if len(capture) != len(regimes.labels):
        raise ValueError(f"found {len(regimes.labels)} labels for {len(capture)} cameras")
    frame = _level_frame(
        capture.positions, estimate_up(capture) if regimes.up is None else regimes.up
    )
    positions = capture.positions @ frame.T
    positions[:, 2] -= np.median(positions[regimes.labels == 0, 2])
    reach = 0.03 * np.ptp(np.quantile(positions, [0.02, 0.98], axis=0), axis=0).max()
    sight = None if capture.axes is None else reach * capture.axes[:, 2] @ frame.T

    figure = Figure(figsize=(11, 5), layout="constrained")
    above, side = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for axes, shown in ((above, [0, 1]), (side, [0, 2])):
        _draw(axes, regimes, positions[:, shown], None if sight is None else sight[:, shown])
    above.set(title="From above", xlabel="length", ylabel="width")
    side.set(title="From the side", xlabel="length", ylabel="height")
    titles = [f"{name} ({len(members):,})" for name, members in regimes.groups.items()]
    legend = figure.legend(
        above.collections,
        [f" {title}" for title in titles],  # matplotlib hides a label that starts with "_"
        loc="outside lower center",
        ncols=min(len(titles), 6),
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _level_frame(positions: Floats, up: Floats) -> Floats:
    """Rows: the capture's longest level direction, the one across it, and up."""
    level = np.linalg.svd(up[None])[2][1:]
    along = principal_axes(positions @ level.T)[-1] @ level
    return np.stack([along, np.cross(up, along), up])


def _draw(axes: Axes, regimes: Regimes, positions: Floats, sight: Floats | None) -> None:
    for i, members in enumerate(regimes.groups.values()):
        color = COLORS[i % len(COLORS)]
        layer = 3 - len(members) / len(positions)  # small regimes lie on top
        dots = positions[members[sample_indices(len(members), _MAX_DOTS)]]
        axes.scatter(dots[:, 0], dots[:, 1], s=12, color=color, linewidths=0, zorder=layer)
        if sight is not None:
            chosen = members[sample_indices(len(members), _MAX_SIGHT_LINES)]
            starts = positions[chosen]
            path = np.stack([starts, starts + sight[chosen], starts * np.nan], axis=1)
            axes.plot(*path.reshape(-1, 2).T, color=color, linewidth=0.6, alpha=0.5, zorder=1)
    axes.set_aspect("equal", adjustable="datalim")
    axes.spines[["top", "right"]].set_visible(False)
