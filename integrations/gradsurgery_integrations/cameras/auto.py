"""Regimes without labels: layers of height first, then modes of viewing distance."""

from dataclasses import replace

import numpy as np

from .arrays import Floats, Ints, neighbours, sample_indices
from .capture import Capture
from .clustering import MIN_DISTANCE_RATIO, distance_modes
from .distance import log_depths, log_focus_distances, surrounds
from .layers import Layers, lowest_layer
from .regimes import Regimes, ranked
from .vertical import estimate_up

_BEYOND_DOUBT = np.log(5)  # a ratio of distances that needs no other support


def find_regimes(capture: Capture) -> Regimes:
    depths = log_depths(capture)
    # Distances to nearby points, in whatever direction, only roughly follow viewing distance.
    rough = capture.axes is None and capture.depths is None and depths is not None
    capture = replace(capture, depths=None if depths is None else np.exp(depths), points=None)
    layers = lowest_layer(capture)
    if layers is not None:
        return _by_height(capture, layers, None if rough else depths)
    if depths is not None:
        return _described(_by_distance(capture, depths, rough=rough), depths, "viewing distances")
    radii = _log_orbit_radii(capture)
    if radii is not None:
        return _described(_by_distance(capture, radii), radii, "distances to the common subject")
    reason = "no layer of cameras stands apart in height, and viewing distances are unknown"
    return ranked(np.zeros(len(capture), int), reason, capture.positions @ estimate_up(capture))


def _described(ranks: Ints, distances: Floats, quantity: str) -> Regimes:
    if ranks.any():
        medians = [f"{np.exp(np.median(distances[ranks == i])):.3g}" for i in np.unique(ranks)]
        return ranked(ranks, f"{quantity} gather around {' and '.join(medians)}", distances)
    low, high = np.exp(np.quantile(distances, [0.05, 0.95]))
    reason = f"{quantity} ({low:.3g} to {high:.3g}) do not fall into distinct groups"
    return ranked(ranks, reason, distances)


def _by_height(capture: Capture, layers: Layers, depths: Floats | None) -> Regimes:
    gap = layers.gap
    heights = gap.height.of(capture.positions)
    above = heights > gap.cut
    heights = heights - np.median(gap.layers[0])
    ranks: Ints = above.astype(int)
    if depths is None:
        ranks[above] += distance_modes(np.log(heights[above]), among=len(capture))
    else:
        ranks[above] += _by_distance(capture.subset(above), depths[above], among=len(capture))
        ranks = _with_close_ups(capture, ranks, depths)
    rise = np.median(heights[above])
    reason = f"{above.sum()} cameras are about {rise:.3g} units above the lowest layer"
    if layers.from_the_air:
        reason += ", looking down"
    if layers.distance_ratio is not None:
        reason += f", at {layers.distance_ratio:.1f} times its viewing distance"
    if ranks.max() > 1:
        reason += f"; {'height' if depths is None else 'viewing distance'} divides a layer further"
    return ranked(ranks, reason, heights, estimate_up(capture, hint=gap.height.up))


def _with_close_ups(capture: Capture, ranks: Ints, depths: Floats) -> Ints:
    """Divide the lowest layer too, if it holds close-ups beside views that are still near."""
    lowest = ranks == 0
    inner = _by_distance(capture.subset(lowest), depths[lowest], among=len(capture))
    step = np.median(depths[ranks == 1]) - np.median(depths[lowest][inner == inner.max()])
    if step < np.log(MIN_DISTANCE_RATIO):
        return ranks
    ranks = ranks + int(inner.max())
    ranks[lowest] = inner
    return ranks


def _by_distance(
    capture: Capture, distances: Floats, among: int | None = None, rough: bool = False
) -> Ints:
    """Modes of log distance, except those that differ only in which way the camera faced."""
    ranks = distance_modes(distances, among)
    for rank in range(ranks.max(), 0, -1):
        step = np.median(distances[ranks == rank]) - np.median(distances[ranks == rank - 1])
        pair = np.flatnonzero((ranks == rank) | (ranks == rank - 1))
        pair = pair[sample_indices(len(pair), 500)]
        if step < _BEYOND_DOUBT and (rough or _mingled(capture.subset(pair), ranks[pair])):
            ranks = ranks - (ranks >= rank)
    return ranks


def _mingled(capture: Capture, ranks: Ints) -> bool:
    """Whether a camera's neighbours are nearly as often of the other group as by chance."""
    share = np.mean(ranks == ranks[0])
    mixed = np.mean(ranks[neighbours(capture.positions, 3)] != ranks[:, None])
    return capture.axes is not None and bool(mixed > 0.6 * 2 * share * (1 - share))


def _log_orbit_radii(capture: Capture) -> Floats | None:
    """Distances to the subject of one or more orbits."""
    if capture.axes is not None:
        return log_focus_distances(capture)
    offsets = capture.positions - capture.positions.mean(axis=0)
    radii = np.linalg.norm(offsets, axis=1)
    if not radii.all():
        return None
    logs: Floats = np.log(radii)
    ranks = distance_modes(logs)
    return logs if all(surrounds(offsets[ranks == i]) for i in np.unique(ranks)) else None
