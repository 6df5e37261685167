"""`split_cameras` and its methods."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from gradsurgery_integrations.cameras.auto.layers import lowest_layer
from gradsurgery_integrations.cameras.auto.verdict import find_regimes
from gradsurgery_integrations.cameras.geometry.arrays import Floats, Ints
from gradsurgery_integrations.cameras.geometry.capture import CaptureGeometry, read_capture
from gradsurgery_integrations.cameras.geometry.clustering import (
    distance_modes,
    gaussian_mixture,
    kmeans,
)
from gradsurgery_integrations.cameras.geometry.distance import log_depths
from gradsurgery_integrations.cameras.geometry.vertical import estimate_up
from gradsurgery_integrations.cameras.labelled import (
    Patterns,
    labels_from_patterns,
    regimes_from_labels,
)
from gradsurgery_integrations.cameras.regimes import MAX_REGIMES, Regimes, bimodality, ranked

#: The methods of `split_cameras`.
METHODS = ("auto", "median", "altitude", "depth", "kmeans", "gmm")


def split_cameras(
    poses: Any = None,
    method: str = "auto",
    *,
    depths: Any = None,
    points: Any = None,
    names: Sequence[str] | None = None,
    labels: Any = None,
    patterns: Patterns | None = None,
    groups: int | None = None,
) -> Regimes:
    """Group cameras into regimes, nearest first.

    Args:
        poses: (N, 4, 4) or (N, 3, 4) camera-to-world matrices in OpenCV axes, (N, 3) positions,
            or camera objects that `poses_of` knows. Optional with `labels` or `patterns`. For
            OpenGL axes, negate the second and third columns first.
        method: "auto" decides whether there are regimes, and how many. The rest always split:
            "median" at the median distance to the cameras' centroid (CrossGrad-GS), "altitude" by
            height, "depth" by viewing distance, and "kmeans" and "gmm" by viewing distance where
            it is known and else by height.
        depths: each camera's median depth of observed points; NaN or None where unknown.
        points: (P, 3) scene points, from which depths are estimated if not given.
        names: image names, for `patterns`.
        labels: a whole number (lowest nearest) or a string per camera, in place of a method.
            Strings become the names, in order of meaning (street before aerial) or else of
            geometry. There may be 64 regimes.
        patterns: `{regime: glob or substring}` over `names`, in place of a method. Case is
            ignored, the first match wins, and an image that matches none is an error.
        groups: how many regimes a method other than "auto" makes. Two by default.

    **How "auto" decides.** It uses no up axis, unit or group size, so rotating, scaling or shifting
    the world changes nothing. It searches a fixed sample of 1,500 cameras, and then labels all.

    1. It looks, along any direction and above the terrain that level-looking cameras follow, for a
       thin layer with empty space beside it. The other cameras must be over that layer and must not
       look like strays. Known viewing distances must differ by 1.8 times; less will do when the
       lower cameras look level and the upper ones down.
    2. Failing that, it looks for valleys in log viewing distance, between groups at least 1.8 times
       apart. Distances come from `depths`, from `points`, or from the spot that an orbit faces.
       Groups that stand in the same places and only face different ways must be 5 times apart.
    3. Each part is examined again, and divided if its groups are over 2.1 times apart.
    4. Otherwise the capture has one regime, named "all".

    **Where it fails.** Give full poses, and depths or points, wherever you have them.

    - A regime needs 3 cameras and 2% of the capture. Misregistered cameras are not reported, and a
      group that is misregistered together can pass for a regime.
    - Near and far views from one height need depths or points, unless they orbit one subject.
      Without those, two flights at different heights are judged by their size and spacing.
    - Positions alone cannot tell up from sideways or down. Two parallel rows or two storeys read as
      two regimes, near and far can swap, and rolling hills or a mere dozen cameras often mislead.

    Example:
        >>> split_cameras([[0, 0, 0], [1, 0, 0], [9, 0, 0], [-8, 0, 0]], "median").labels.tolist()
        [0, 0, 1, 1]
    """
    if method not in (*METHODS, "labels", "patterns"):
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    if groups is not None and method not in METHODS[1:]:
        raise ValueError(f"groups goes with one of {', '.join(METHODS[1:])}, not with {method!r}")
    capture = None if poses is None else read_capture(poses, depths, points)
    if labels is not None or patterns is not None:
        if method in METHODS[1:] or (labels is not None and patterns is not None):
            raise ValueError("give only one of a method, labels and patterns")
        if patterns is not None:
            if names is None or not len(names):
                raise ValueError("patterns need the image names, as names=")
            labels = labels_from_patterns(names, patterns)
        return _given(labels, capture)
    if method not in METHODS:
        raise ValueError(f"method {method!r} needs {method}=")
    if capture is None:
        raise ValueError("give the cameras' poses, or labels")
    if method == "auto":
        return ranked(*find_regimes(capture))
    groups = 2 if groups is None else groups
    if not isinstance(groups, Integral) or not 2 <= groups <= MAX_REGIMES:
        raise ValueError(f"groups must be a whole number from 2 to {MAX_REGIMES}, found {groups!r}")
    return _median(capture, groups) if method == "median" else _clustered(capture, method, groups)


def _given(labels: Any, capture: CaptureGeometry | None) -> Regimes:
    if isinstance(labels, Regimes):
        if capture is not None and len(capture) != len(labels.labels):
            raise ValueError(f"found {len(labels.labels)} labels for {len(capture)} cameras")
        return labels
    if capture is None:
        return regimes_from_labels(labels)
    depths = log_depths(capture)
    farness = _heights(capture)[0] if depths is None else depths
    return replace(regimes_from_labels(labels, farness), bimodality=bimodality(farness))


def _median(capture: CaptureGeometry, groups: int) -> Regimes:
    radii = np.linalg.norm(capture.positions - capture.positions.mean(axis=0), axis=1)
    ranks = np.searchsorted(np.quantile(radii, np.arange(1, groups) / groups), radii)
    if not ranks.any():  # most cameras tie for the furthest, as on an exact orbit
        ranks = radii.argsort(kind="stable").argsort() * groups // len(radii)
    where = "the median" if groups == 2 else "quantiles of"
    return ranked(ranks, f"split at {where} distance to the cameras' centroid", radii)


def _clustered(capture: CaptureGeometry, method: str, groups: int) -> Regimes:
    depths = None if method == "altitude" else log_depths(capture)
    if method == "depth" and depths is None:
        raise ValueError("method 'depth' needs depths or scene points for most cameras")
    if depths is None:
        values, at_gaps, up = _heights(capture)
    else:
        values, at_gaps, up = depths, distance_modes(depths), None
    quantity = "height" if depths is None else "log viewing distance"
    if method in ("altitude", "depth") and at_gaps.max() + 1 == groups:
        return ranked(at_gaps, f"split at the gap in {quantity}", values, up)
    if method == "gmm":
        mixture = gaussian_mixture(values, groups)
        return ranked(mixture, f"Gaussian mixture on {quantity}", values, up)
    return ranked(kmeans(values, groups), f"k-means on {quantity}", values, up)


def _heights(capture: CaptureGeometry) -> tuple[Floats, Ints, Floats]:
    """Each camera's height, whether it is above a lowest layer, and the direction of up."""
    layers = lowest_layer(replace(capture, depths=None))
    if layers is None:
        up = estimate_up(capture)
        return capture.positions @ up, np.zeros(len(capture), int), up
    heights = layers.gap.height.of(capture.positions)
    up = estimate_up(capture, hint=layers.gap.height.up)
    return heights, (heights > layers.gap.cut).astype(int), up
