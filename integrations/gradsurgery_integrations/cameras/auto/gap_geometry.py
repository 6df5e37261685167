"""Evidence about a gap, from the positions of the cameras on both sides of it."""

from __future__ import annotations

import numpy as np

from gradsurgery_integrations.cameras.auto.gap import Gap
from gradsurgery_integrations.cameras.geometry.arrays import (
    Floats,
    distances_between,
    sample_indices,
    unit,
)
from gradsurgery_integrations.cameras.geometry.vertical import robust_principal_axes

# Length, width, spacing and thickness of a layer, as shares of the rise: below the floor a
# difference means nothing, and spacing counts half because it also follows the camera count.
_LOOK_FLOORS = np.array([0.1, 0.1, 0.01, 0.01])
_LOOK_WEIGHTS = np.array([1, 1, 0.5, 1])


def evidence(gap: Gap, fitted: int) -> float:
    """The log likelihood ratio for each layer being denser than the space beside it.

    A slice off the edge of one cloud is thin too, but it has no such margin. `fitted` cameras
    are discounted for having chosen the direction.
    """
    return _lower_evidence(gap, fitted) + _lower_evidence(gap.flipped(), fitted)


def _lower_evidence(gap: Gap, fitted: int) -> float:
    lower, upper = gap.layers
    reach = (2 * gap.thicknesses[0] + 0.003) * gap.rise
    top = np.median(lower) + reach
    inside = int((np.abs(lower - np.median(lower)) <= reach).sum()) - fitted
    best = 0.0
    for ceiling in np.sort(upper)[[int(share * (len(upper) - 1)) for share in (0, 0.1, 0.25)]]:
        between = int(((gap.heights > top) & (gap.heights < ceiling)).sum())
        margin = (ceiling - top) / (2 * reach)  # in layer thicknesses
        if inside > 0 and margin >= 1 and inside * margin > 5 * between:
            counts = np.array([inside, between])
            expected = counts.sum() * np.array([1, margin]) / (1 + margin)
            best = max(best, float(counts @ np.log(np.maximum(counts, 1) / expected)))
    return best


def are_strays(gap: Gap) -> bool:
    """Misregistered cameras are few, do not agree on a height, and fall to both sides."""
    few, many = sorted(gap.layers, key=len)
    if len(few) >= 0.2 * len(gap.heights):
        return False
    if _span(few) < min(0.3, 0.05 * len(few)) * gap.rise:
        return False
    offsets = (many - np.median(many)) / (np.median(few) - np.median(many))
    return len(few) < 7 or bool((offsets < -0.3).sum() > len(few) / 6)


def on_one_plane(positions: Floats, gap: Gap) -> bool:
    """Rows of a survey or streets of a town: the supposed height runs within one flat sheet."""
    both = np.vstack(_equal_samples(positions, gap))
    flatness = extents(both)[0] / gap.rise
    for members in (gap.above, ~gap.above):
        breadth = _span(gap.heights[members]) / gap.rise
        length = extents(positions[members])[-1] / gap.rise
        if flatness < 0.35 and breadth > max(3 * flatness, min(0.15, 0.1 * length)):
            return True
    return False


def steepness(positions: Floats, gap: Gap) -> float:
    """The angle in degrees from a typical camera to the nearest one of the other layer."""
    lower, upper = _equal_samples(positions, gap)
    distances = distances_between(lower, upper)
    links = upper[distances.argmin(axis=1)] - lower, upper - lower[distances.argmin(axis=0)]
    sine = max(float(np.median(unit(offsets) @ gap.height.up)) for offsets in links)
    return float(np.degrees(np.arcsin(np.clip(sine, 0, 1))))


def looks_right_way_up(positions: Floats, gap: Gap) -> bool:
    """Cameras near the scene cover less ground, stand closer together and keep to one height."""
    looks = []
    for members, thickness in zip((~gap.above, gap.above), gap.thicknesses):
        layer = positions[members] / gap.rise
        sizes = np.array([*extents(layer)[1:], spacing(layer), thickness])
        looks.append(np.log(sizes + _LOOK_FLOORS) @ _LOOK_WEIGHTS)
    return bool(looks[0] <= looks[1])


def extents(positions: Floats) -> list[float]:
    """The size of a cloud along its principal axes, smallest first."""
    return sorted(_span(positions @ axis) for axis in robust_principal_axes(positions))


def spacing(positions: Floats) -> float:
    """The typical distance to the next place that a photo was taken from; a rig is one place."""
    distances = distances_between(positions[sample_indices(len(positions), 100)], positions)
    apart = distances > 1e-3 * np.median(distances)
    return float(np.median(np.where(apart, distances, distances.max()).min(axis=1)))


def _span(values: Floats) -> float:
    return float(np.ptp(np.quantile(values, [0.1, 0.9])))


def _equal_samples(positions: Floats, gap: Gap) -> list[Floats]:
    """The same number of positions from each layer, so that a small one counts as much."""
    layers = positions[~gap.above], positions[gap.above]
    return [np.resize(layer[sample_indices(len(layer), 200)], (200, 3)) for layer in layers]
