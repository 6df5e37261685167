"""`split_cameras` and its methods."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from .arrays import Floats
from .auto import find_regimes
from .capture import Capture, read_capture
from .clustering import gaussian_mixture, kmeans
from .distance import log_depths
from .labelled import Patterns, labels_from_patterns, regimes_from_labels
from .regimes import MAX_REGIMES, Regimes, bimodality, ranked
from .vertical import estimate_up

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
            or camera objects that `poses_of` knows. Optional with `labels` or `patterns`.
        method: "auto" decides whether there are regimes, and how many. The rest always split:
            "median" at the median distance to the cameras' centroid (CrossGrad-GS), "altitude" by
            height, "depth" by viewing distance, and "kmeans" and "gmm" by viewing distance where
            it is known and else by height.
        depths: each camera's median depth of observed points; NaN or None where unknown.
        points: (P, 3) scene points, from which depths are estimated if not given.
        names: image names, for `patterns`.
        labels: a whole number (lowest nearest) or a string per camera, in place of a method.
        patterns: `{regime: glob or substring}` over `names`, in place of a method.
        groups: how many regimes a method other than "auto" makes. Two by default.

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
        return find_regimes(capture)
    groups = 2 if groups is None else groups
    if not isinstance(groups, Integral) or not 2 <= groups <= MAX_REGIMES:
        raise ValueError(f"groups must be a whole number from 2 to {MAX_REGIMES}, found {groups!r}")
    return _median(capture, groups) if method == "median" else _clustered(capture, method, groups)


def _given(labels: Any, capture: Capture | None) -> Regimes:
    if isinstance(labels, Regimes):
        if capture is not None and len(capture) != len(labels.labels):
            raise ValueError(f"found {len(labels.labels)} labels for {len(capture)} cameras")
        return labels
    if capture is None:
        return regimes_from_labels(labels)
    farness = _farness(capture)[0]
    return replace(regimes_from_labels(labels, farness), bimodality=bimodality(farness))


def _median(capture: Capture, groups: int) -> Regimes:
    radii = np.linalg.norm(capture.positions - capture.positions.mean(axis=0), axis=1)
    # By rank, so that cameras at one distance, as on an orbit, still fill every group.
    ranks = radii.argsort(kind="stable").argsort() * groups // len(radii)
    where = "the median" if groups == 2 else "quantiles of"
    return ranked(ranks, f"split at {where} distance to the cameras' centroid", radii)


def _clustered(capture: Capture, method: str, groups: int) -> Regimes:
    if method == "altitude":
        capture = replace(capture, depths=None, points=None)
    values, quantity = _farness(capture)
    if method == "depth" and quantity == "height":
        raise ValueError("method 'depth' needs depths or scene points, and there are none")
    if method == "gmm":
        return ranked(gaussian_mixture(values, groups), f"Gaussian mixture on {quantity}", values)
    return ranked(kmeans(values, groups), f"k-means on {quantity}", values)


def _farness(capture: Capture) -> tuple[Floats, str]:
    depths = log_depths(capture)
    if depths is not None:
        return depths, "log viewing distance"
    return capture.positions @ estimate_up(capture), "height"
