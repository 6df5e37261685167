"""Regimes without labels: layers of height first, then modes of viewing distance."""

from dataclasses import replace

import numpy as np

from .arrays import Floats, Ints, neighbours, sample_indices
from .capture import Capture
from .clustering import MIN_DISTANCE_RATIO, distance_modes, fewest_cameras
from .distance import log_depths, log_focus_distances, surrounds
from .layers import Layers, find_layers
from .regimes import Regimes, ranked
from .vertical import estimate_up

_SEARCHED_CAMERAS = 1500
_ONE_PLACE_RATIO = 5.0


def find_regimes(capture: Capture) -> Regimes:
    depths = log_depths(capture)
    distances, quantity = depths, "viewing distances"
    if distances is None:
        distances, quantity = _log_orbit_radii(capture), "distances to the cameras' common subject"
    rough = capture.axes is None and capture.depths is None and depths is not None
    trusted = depths if capture.axes is None else distances  # a centroid need not be the subject
    capture = replace(capture, depths=None if trusted is None else np.exp(trusted), points=None)
    layers = lowest_layer(capture)
    if layers is not None:
        return _by_height(capture, layers, None if rough else depths)
    if distances is None:
        reason = "no layer of cameras stands apart in height, and viewing distances are unknown"
        return ranked(np.zeros(len(capture), int), reason, capture.positions @ estimate_up(capture))
    ranks = _by_distance(capture, distances, rough=rough)
    if ranks.any():
        medians = [f"{np.exp(np.median(distances[ranks == i])):.3g}" for i in np.unique(ranks)]
        return ranked(ranks, f"{quantity} gather around {' and '.join(medians)}", distances)
    low, high = np.exp(np.quantile(distances, [0.05, 0.95]))
    reason = f"{quantity} ({low:.3g} to {high:.3g}) do not fall into distinct groups"
    return ranked(ranks, reason, distances)


def lowest_layer(capture: Capture) -> Layers | None:
    """The gap above the lowest layer, judged on a sample of the cameras."""
    sample = capture.subset(sample_indices(len(capture), _SEARCHED_CAMERAS))
    fewest = fewest_cameras(len(sample))
    layers = find_layers(sample)
    while layers is not None and layers.gap.height.floor is None:
        sample = sample.subset(~layers.gap.above)
        lower = find_layers(sample, layers.gap.height.up)
        if lower is None or min(map(len, lower.gap.layers)) < fewest or lower.gap.clarity < 8:
            break
        if not lower.from_the_air and lower.gap.rise < 0.05 * layers.gap.rise:
            break  # such as a phone and a pole, both far below a drone
        layers = lower
    return layers


def _by_height(capture: Capture, layers: Layers, depths: Floats | None) -> Regimes:
    gap = layers.gap
    heights = gap.height.of(capture.positions)
    above = heights > gap.cut
    heights = heights - np.median(gap.layers[0])
    ranks = above.astype(int)
    if depths is None:
        ranks[above] += distance_modes(np.log(heights[above]), among=len(capture))
    else:
        ranks[above] += _by_distance(capture.subset(above), depths[above], among=len(capture))
        ranks = _with_close_ups(capture, ranks, depths)
    reason = (
        f"{above.sum()} cameras are about {np.median(heights[above]):.3g} above the lowest layer"
    )
    if layers.from_the_air:
        reason += ", looking down"
    if layers.distance_ratio is not None:
        reason += f", at {layers.distance_ratio:.1f} times its viewing distance"
    return ranked(ranks, reason, heights, estimate_up(capture, hint=gap.height.up))


def _with_close_ups(capture: Capture, ranks: Ints, depths: Floats) -> Ints:
    """Divide the lowest layer too, if it holds close-ups beside views that are still near."""
    lowest = ranks == 0
    inner = _by_distance(capture.subset(lowest), depths[lowest], among=len(capture))
    step = np.median(depths[ranks == 1]) - np.median(depths[lowest][inner == inner.max()])
    if step < np.log(MIN_DISTANCE_RATIO):
        return ranks
    ranks = ranks + inner.max()
    ranks[lowest] = inner
    return ranks


def _by_distance(
    capture: Capture, distances: Floats, among: int | None = None, rough: bool = False
) -> Ints:
    """Modes of log distance, except those that differ only in which way the camera faced."""
    ranks = distance_modes(distances, among)
    if capture.axes is None and not rough:
        return ranks
    for rank in range(ranks.max(), 0, -1):
        step = np.median(distances[ranks == rank]) - np.median(distances[ranks == rank - 1])
        pair = np.flatnonzero((ranks == rank) | (ranks == rank - 1))
        pair = pair[sample_indices(len(pair), 500)]
        if step < np.log(_ONE_PLACE_RATIO) and (
            rough or _mingled(capture.positions[pair], ranks[pair])
        ):
            ranks = ranks - (ranks >= rank)
    return ranks


def _mingled(positions: Floats, ranks: Ints) -> bool:
    """Whether a camera's neighbours are nearly as often of the other group as by chance."""
    share = np.mean(ranks == ranks[0])
    mixed = np.mean(ranks[neighbours(positions, 3)] != ranks[:, None])
    return bool(mixed > 0.6 * 2 * share * (1 - share))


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
