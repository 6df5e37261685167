"""Whether a gap in height divides a ground layer from cameras above it."""

from dataclasses import dataclass

import numpy as np

from .arrays import Floats, distances_between, sample_indices, spread, unit
from .capture import Capture
from .clustering import MIN_DISTANCE_RATIO
from .distance import log_focus_distances
from .gaps import Gap, propose_gaps
from .vertical import could_be_up, estimate_up, lean, pitches, robust_principal_axes, upright_share

_MIN_CLARITY = 3.0
_MIN_WIDTH = 0.15
_MIN_EVIDENCE = 15.0
_MIN_RATIO_FROM_THE_AIR = 1.3


@dataclass(frozen=True)
class Layers:
    """A gap that was accepted, with the near cameras below it."""

    gap: Gap
    from_the_air: bool  # the lower cameras look level and the upper ones down
    distance_ratio: float | None  # of viewing distances, where they are known


def find_layers(capture: Capture, up: Floats | None = None) -> Layers | None:
    """The lowest layer of `capture` and the gap above it, if the two sides are regimes."""
    usual_up = estimate_up(capture)
    best = None
    for gap in propose_gaps(capture, up):
        if gap.clarity < _MIN_CLARITY or gap.width < _MIN_WIDTH:
            continue
        layers = _judged(capture, gap if up is not None else _right_way_up(capture, gap), usual_up)
        if layers is not None and layers.from_the_air:
            return layers
        best = best or layers
    return best


def _judged(capture: Capture, gap: Gap, usual_up: Floats) -> Layers | None:
    from_the_air = _from_the_air(capture, gap)
    upright = _both_upright(capture, gap, gap.height.up)
    if _both_upright(capture, gap, usual_up) and not (
        upright and could_be_up(capture, gap.height.up)
    ):
        return None  # side by side, not one above the other
    if not (from_the_air and upright) and _on_one_plane(capture, gap):
        return None
    if not from_the_air and (gap.height.floor is not None or _are_strays(gap)):
        return None
    tilted = capture.axes is not None and upright and abs(gap.height.up @ usual_up) < 0.985
    if tilted and not from_the_air and max(gap.thicknesses) > 0.25:
        return None
    fitted = 0 if from_the_air and upright else 3  # any three cameras lie in a plane
    if sum(_evidence(side, fitted) for side in (gap, gap.flipped())) < _MIN_EVIDENCE:
        return None
    if _steepness(capture, gap) < (0.15 if from_the_air else 0.35):
        return None  # a slope, or terraces
    ratio = _distance_ratio(capture, gap)
    if ratio is None:
        accepted = from_the_air or _far_for_their_size(capture, gap)
    else:
        accepted = ratio >= (_MIN_RATIO_FROM_THE_AIR if from_the_air else MIN_DISTANCE_RATIO)
    return Layers(gap, from_the_air, ratio) if accepted else None


def _right_way_up(capture: Capture, gap: Gap) -> Gap:
    """By how the cameras are held, else by their depths, else by the look of the layers."""
    if capture.axes is not None and abs(vote := lean(capture.axes, gap.height.up)) > 0.3:
        return gap if vote > 0 else gap.flipped()
    if capture.depths is not None:
        vote = np.median(capture.depths[gap.above]) - np.median(capture.depths[~gap.above])
        return gap if vote > 0 else gap.flipped()
    # Cameras near the scene cover less ground, stand closer together and keep to one height.
    looks = []
    for members, thickness in zip((~gap.above, gap.above), gap.thicknesses, strict=True):
        positions = capture.positions[members]
        sizes = np.append(_extents(positions)[1:], _spacing(positions)) / gap.rise
        looks.append(np.log(np.append(sizes, thickness) + [0.1, 0.1, 0.01, 0.01]) @ [1, 1, 0.5, 1])  # noqa: RUF005
    return gap if looks[1] >= looks[0] else gap.flipped()


def _from_the_air(capture: Capture, gap: Gap) -> bool:
    if capture.axes is None:
        return False
    angles = pitches(capture.axes, gap.height.up)
    lower, upper = angles[~gap.above], angles[gap.above]
    scarce = ~gap.above if len(lower) < len(upper) else gap.above
    # Misregistered cameras point anywhere; a handful of them must not pass for a layer.
    steady = upright_share(capture.axes[scarce], gap.height.up) >= 0.7 or not _are_strays(gap)
    return bool(
        steady
        and -20 < np.median(lower) < 40
        and np.median(upper) < np.median(lower) - 15
        and np.mean(upper < -10) >= 0.7
    )


def _both_upright(capture: Capture, gap: Gap, up: Floats) -> bool:
    axes = capture.axes
    return axes is not None and all(
        upright_share(axes[members], up) >= 0.6 for members in (gap.above, ~gap.above)
    )


def _on_one_plane(capture: Capture, gap: Gap) -> bool:
    """Rows of a survey or streets of a town: the "height" runs within one flat sheet."""
    positions = capture.positions
    both = np.vstack([_resampled(positions[gap.above]), _resampled(positions[~gap.above])])
    flatness = spread(both @ robust_principal_axes(both)[0]) / gap.rise
    for members in (gap.above, ~gap.above):
        breadth = np.ptp(np.quantile(gap.heights[members], [0.1, 0.9])) / gap.rise
        length = _extents(positions[members])[-1] / gap.rise
        if flatness < 0.15 and breadth > max(8 * flatness, min(0.15, 0.1 * length)):
            return True
    return False


def _resampled(positions: Floats) -> Floats:
    """Exactly 200 of the positions, so that layers of any size count equally."""
    return np.resize(positions[sample_indices(len(positions), 200)], (200, 3))


def _are_strays(gap: Gap) -> bool:
    """Misregistered cameras are few, do not agree on a height, and fall to both sides."""
    few, many = sorted(gap.layers, key=len)
    if len(few) >= 0.2 * len(gap.heights):
        return False
    if np.ptp(np.quantile(few, [0.1, 0.9])) < min(0.3, 0.05 * len(few)) * gap.rise:
        return False
    offsets = (many - np.median(many)) / (np.median(few) - np.median(many))
    return len(few) < 7 or bool((offsets < -0.3).sum() > len(few) / 6)


def _evidence(gap: Gap, fitted: int) -> float:
    """The log likelihood ratio for the lower layer being denser than the space just above it.

    A slice off the edge of one cloud is thin too, but it has no such margin.
    """
    lower, upper = gap.layers
    reach = (2 * gap.thicknesses[0] + 0.003) * gap.rise
    top = np.median(lower) + reach
    inside = int((np.abs(lower - np.median(lower)) <= reach).sum()) - fitted
    best = 0.0
    for ceiling in np.quantile(upper, [0, 0.1], method="lower"):
        between = int(((gap.heights > top) & (gap.heights < ceiling)).sum())
        margin = (ceiling - top) / (2 * reach)  # in layer thicknesses
        if inside > 0 and margin >= 1 and inside * margin > 5 * between:
            counts = np.array([inside, between])
            expected = counts.sum() * np.array([1, margin]) / (1 + margin)
            best = max(best, float(counts @ np.log(np.maximum(counts, 1) / expected)))
    return best


def _steepness(capture: Capture, gap: Gap) -> float:
    """The slope from a typical camera to the nearest one of the other layer."""
    lower, upper = (_resampled(capture.positions[side]) for side in (~gap.above, gap.above))
    distances = distances_between(lower, upper)
    sines = [
        np.median(_sines(upper[distances.argmin(axis=1)] - lower, gap.height.up)),
        np.median(_sines(upper - lower[distances.argmin(axis=0)], gap.height.up)),
    ]
    return float(np.tan(np.arcsin(np.clip(max(sines), 0, 1))))


def _sines(offsets: Floats, up: Floats) -> Floats:
    return unit(offsets) @ up


def _distance_ratio(capture: Capture, gap: Gap) -> float | None:
    """How many times further the upper cameras are from what they see, if that can be told."""
    lower, upper = capture.subset(~gap.above), capture.subset(gap.above)
    if lower.depths is not None and upper.depths is not None:
        return float(np.median(upper.depths) / np.median(lower.depths))
    near, far = log_focus_distances(lower), log_focus_distances(upper)
    if near is None or far is None:
        return None
    ratio = float(np.exp(np.median(far) - np.median(near)))
    if capture.axes is None:  # two rings, and the subject is taken to be level with the lower
        return float(np.hypot(ratio, gap.rise / np.exp(np.median(near))))
    return ratio


def _far_for_their_size(capture: Capture, gap: Gap) -> bool:
    """With nothing known of the scene, the rise must be large beside the layers themselves."""
    lower, upper = capture.positions[~gap.above], capture.positions[gap.above]
    spacing = min(_spacing(lower), _spacing(upper))
    _, width, length = _extents(lower)
    if capture.axes is None or not _both_upright(capture, gap, gap.height.up):
        return gap.rise >= 1.2 * spacing and (
            gap.rise >= 0.1 * width or min(gap.thicknesses) < 0.02
        )
    if np.median(pitches(capture.axes[~gap.above], gap.height.up)) < -20:  # two flights
        return bool(gap.rise >= max(2 * spacing, 0.1 * width))
    # Both look level. Storeys of a building and rows of a facade scan are a few metres apart.
    return bool(gap.rise >= 2 * spacing and (gap.rise >= length or gap.thicknesses[0] < 0.01))


def _extents(positions: Floats) -> Floats:
    """The size of the cloud along its principal axes, smallest first."""
    along = positions @ robust_principal_axes(positions).T
    extents: Floats = np.sort(np.ptp(np.quantile(along, [0.1, 0.9], axis=0), axis=0))
    return extents


def _spacing(positions: Floats) -> float:
    """The typical distance to the next place that a photo was taken from; a rig is one place."""
    distances = distances_between(positions[sample_indices(len(positions), 100)], positions)
    apart = distances > 1e-3 * np.median(distances)
    return float(np.median(np.where(apart, distances, distances.max()).min(axis=1)))
