"""The test of whether a gap in height divides cameras near a scene from cameras far above it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradsurgery_integrations.cameras.auto import gap_geometry as geometry
from gradsurgery_integrations.cameras.auto.gap import Gap
from gradsurgery_integrations.cameras.auto.proposals import propose_gaps
from gradsurgery_integrations.cameras.geometry.arrays import Floats, sample_indices, spread
from gradsurgery_integrations.cameras.geometry.capture import CaptureGeometry
from gradsurgery_integrations.cameras.geometry.clustering import MIN_DISTANCE_RATIO, fewest_cameras
from gradsurgery_integrations.cameras.geometry.distance import log_focus_distances
from gradsurgery_integrations.cameras.geometry.vertical import (
    could_be_up,
    estimate_up,
    lean,
    pitches,
    upright_share,
)

_SEARCHED_CAMERAS = 1500
_MIN_CLARITY = 3.0
_MIN_FURTHER_CLARITY = 8.0  # for a gap below the first, which makes a third regime
_MIN_WIDTH = 0.15
_MIN_EVIDENCE = 15.0
_STEADY_DISTANCE = 0.25  # the spread of log distance within one orbit
_DIFFUSE = 0.25  # the thickness from which a layer is cameras at mixed heights


@dataclass(frozen=True)
class Layers:
    """A gap that was accepted, with the near cameras below it."""

    gap: Gap
    from_the_air: bool  # the lower cameras look level and the upper ones down
    distance_ratio: float | None  # of viewing distances, where they are known


def lowest_layer(capture: CaptureGeometry) -> Layers | None:
    """The gap above the lowest layer, judged on a sample of the cameras."""
    sample = capture.subset(sample_indices(len(capture), _SEARCHED_CAMERAS))
    fewest = fewest_cameras(len(sample))
    layers = _clearest(sample)
    while layers is not None and layers.gap.height.floor is None:
        sample = sample.subset(~layers.gap.above)
        lower = _clearest(sample, layers.gap.height.up)
        if lower is None or min(map(len, lower.gap.layers)) < fewest:
            break
        # A phone and a camera on a pole are one regime beside a drone far above both.
        slight = not lower.from_the_air and lower.gap.rise < 0.05 * layers.gap.rise
        if slight or lower.gap.clarity < _MIN_FURTHER_CLARITY:
            break
        layers = lower
    return layers


def _clearest(capture: CaptureGeometry, up: Floats | None = None) -> Layers | None:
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


def _right_way_up(capture: CaptureGeometry, gap: Gap) -> Gap:
    """By how the cameras are held, else by their depths, else by the look of the layers."""
    vote = 0.0 if capture.axes is None else lean(capture.axes, gap.height.up)
    if abs(vote) > 0.3:
        right = vote > 0
    elif capture.depths is not None:
        right = bool(np.median(capture.depths[gap.above]) > np.median(capture.depths[~gap.above]))
    else:
        right = geometry.looks_right_way_up(capture.positions, gap)
    return gap if right else gap.flipped()


def _judged(capture: CaptureGeometry, gap: Gap, usual_up: Floats) -> Layers | None:
    from_the_air = _from_the_air(capture, gap)
    if not (
        _stands_apart(capture, gap, from_the_air)
        and _is_vertical(capture, gap, from_the_air, usual_up)
    ):
        return None
    ratio = _distance_ratio(capture, gap)
    if ratio is None:
        accepted = from_the_air or _far_for_their_size(capture, gap)
    elif from_the_air:  # the more that orientations show a drone, the less distances have to
        accepted = ratio >= 1.3 or _is_a_street(capture, gap)
    else:
        pitch_unknown = capture.axes is None and capture.depths is not None
        accepted = ratio >= (1.5 if pitch_unknown else MIN_DISTANCE_RATIO)
    return Layers(gap, from_the_air, ratio) if accepted else None


def _from_the_air(capture: CaptureGeometry, gap: Gap) -> bool:
    if capture.axes is None:
        return False
    angles = pitches(capture.axes, gap.height.up)
    lower, upper = angles[~gap.above], angles[gap.above]
    scarce = ~gap.above if len(lower) < len(upper) else gap.above
    # Misregistered cameras point anywhere; a handful of them must not pass for a layer.
    steady = upright_share(capture.axes[scarce], gap.height.up) >= 0.7
    return bool(
        -20 < np.median(lower) < 40
        and np.median(upper) < np.median(lower) - 15
        and np.mean(upper < -10) >= 0.7
        and (steady or not geometry.are_strays(gap))
    )


def _stands_apart(capture: CaptureGeometry, gap: Gap, from_the_air: bool) -> bool:
    """Whether the gap is more than chance, misregistration or the edge of one cloud."""
    if from_the_air:
        fitted = 0 if _both_upright(capture, gap, gap.height.up) else 3
        return geometry.evidence(gap, fitted) >= _MIN_EVIDENCE
    if gap.height.floor is not None or geometry.are_strays(gap):
        return False
    needed = _MIN_EVIDENCE * (2 if max(gap.thicknesses) > _DIFFUSE else 1)
    return geometry.evidence(gap, fitted=3) >= needed


def _is_vertical(capture: CaptureGeometry, gap: Gap, from_the_air: bool, usual_up: Floats) -> bool:
    """Whether one layer is over the other, rather than beside it or further up a slope."""
    up = gap.height.up
    upright = _both_upright(capture, gap, up)
    plausible = could_be_up(capture, up) if upright else from_the_air  # or else portrait photos
    if not plausible and _both_upright(capture, gap, usual_up):
        return False
    # One straight row is thin in every direction across it, so it cannot vouch for a tilt.
    tilted = upright and abs(up @ usual_up) < np.cos(np.radians(10))
    if tilted and not from_the_air and max(gap.thicknesses) > _DIFFUSE:
        return False
    if not (from_the_air and upright) and geometry.on_one_plane(capture.positions, gap):
        return False
    return geometry.steepness(capture.positions, gap) >= (8 if from_the_air else 20)


def _both_upright(capture: CaptureGeometry, gap: Gap, up: Floats) -> bool:
    axes = capture.axes
    return axes is not None and all(
        upright_share(axes[members], up) >= 0.6 for members in (gap.above, ~gap.above)
    )


def _distance_ratio(capture: CaptureGeometry, gap: Gap) -> float | None:
    """How many times further the upper cameras are from what they see, if that can be told."""
    if capture.depths is not None:
        return float(np.median(capture.depths[gap.above]) / np.median(capture.depths[~gap.above]))
    shared = None if capture.axes is None else log_focus_distances(capture)
    near, far = (
        log_focus_distances(capture.subset(side)) if shared is None else shared[side]
        for side in (~gap.above, gap.above)
    )
    if near is None or far is None or spread(near) > _STEADY_DISTANCE:
        return None  # no orbit, so no telling where the subject is
    ratio = float(np.exp(np.median(far) - np.median(near)))
    if capture.axes is None:  # two rings, and the subject is taken to be level with the lower
        return float(np.hypot(ratio, gap.rise / np.exp(np.median(near))))
    return ratio


def _is_a_street(capture: CaptureGeometry, gap: Gap) -> bool:
    """Views down a street can reach as far as a low drone's, but unlike an orbit's they vary."""
    if capture.depths is None or gap.thicknesses[0] > 0.02:
        return False
    return spread(np.log(capture.depths[~gap.above])) > _STEADY_DISTANCE


def _far_for_their_size(capture: CaptureGeometry, gap: Gap) -> bool:
    """With nothing known of the scene, the rise must be large beside the layers themselves."""
    lower, upper = capture.positions[~gap.above] / gap.rise, capture.positions[gap.above] / gap.rise
    spacing = min(geometry.spacing(lower), geometry.spacing(upper))
    _, width, length = geometry.extents(lower)
    if capture.axes is None or not _both_upright(capture, gap, gap.height.up):
        return spacing <= 0.8 and (width <= 10 or min(gap.thicknesses) < 0.02)
    if np.median(pitches(capture.axes[~gap.above], gap.height.up)) < -20:  # two flights
        return spacing <= 0.5 and width <= 10
    # Both look level. Storeys of a building and rows of a facade scan are a few metres apart.
    return spacing <= 0.5 and (length <= 1 or gap.thicknesses[0] < 0.01)
