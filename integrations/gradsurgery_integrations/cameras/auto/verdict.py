"""Regimes without labels: layers of height first, then modes of viewing distance."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradsurgery_integrations.cameras.auto.layers import Layers, lowest_layer
from gradsurgery_integrations.cameras.geometry.arrays import (
    Floats,
    Ints,
    neighbours,
    sample_indices,
)
from gradsurgery_integrations.cameras.geometry.capture import CaptureGeometry
from gradsurgery_integrations.cameras.geometry.clustering import MIN_DISTANCE_RATIO, distance_modes
from gradsurgery_integrations.cameras.geometry.distance import (
    log_depths,
    log_focus_distances,
    surrounds,
)
from gradsurgery_integrations.cameras.geometry.vertical import estimate_up

_BEYOND_DOUBT = np.log(5)  # a ratio of distances that needs no other support


class Verdict(NamedTuple):
    """Each camera's rank, 0 for the nearest regime, and what that rests on."""

    ranks: Ints
    reason: str
    measure: Floats  # the quantity that was judged
    up: Floats | None = None


def find_regimes(capture: CaptureGeometry) -> Verdict:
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
    return Verdict(np.zeros(len(capture), int), reason, capture.positions @ estimate_up(capture))


def _described(ranks: Ints, distances: Floats, quantity: str) -> Verdict:
    if ranks.any():
        medians = [f"{np.exp(np.median(distances[ranks == i])):.3g}" for i in np.unique(ranks)]
        return Verdict(ranks, f"{quantity} gather around {' and '.join(medians)}", distances)
    low, high = np.exp(np.quantile(distances, [0.05, 0.95]))
    reason = f"{quantity} ({low:.3g} to {high:.3g}) do not fall into distinct groups"
    return Verdict(ranks, reason, distances)


def _by_height(capture: CaptureGeometry, layers: Layers, depths: Floats | None) -> Verdict:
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
    return Verdict(ranks, reason, heights, estimate_up(capture, hint=gap.height.up))


def _with_close_ups(capture: CaptureGeometry, ranks: Ints, depths: Floats) -> Ints:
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
    capture: CaptureGeometry, distances: Floats, among: int | None = None, rough: bool = False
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


def _mingled(capture: CaptureGeometry, ranks: Ints) -> bool:
    """Whether a camera's neighbours are nearly as often of the other group as by chance."""
    share = np.mean(ranks == ranks[0])
    mixed = np.mean(ranks[neighbours(capture.positions, 3)] != ranks[:, None])
    return capture.axes is not None and bool(mixed > 0.6 * 2 * share * (1 - share))


def _log_orbit_radii(capture: CaptureGeometry) -> Floats | None:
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
