"""The direction of up, in a world that does not say which it is."""

from __future__ import annotations

import math

import numpy as np

from gradsurgery_integrations.cameras.geometry.arrays import Floats, sample_indices, unit
from gradsurgery_integrations.cameras.geometry.capture import CaptureGeometry


def estimate_up(capture: CaptureGeometry, hint: Floats | None = None) -> Floats:
    """The direction to which the cameras' right axes are level.

    Where that leaves a choice, as on a straight street or without orientations, it is the one
    nearest to `hint`, or else that in which the cameras spread least.
    """
    capture = capture.subset(sample_indices(len(capture), 2000))
    options = np.eye(3) if capture.axes is None else _level_to(capture.axes[:, 0])
    if hint is not None:  # one that the cameras contradict outright means portrait photos
        return unit(options.T @ options @ hint) if np.linalg.norm(options @ hint) > 0.7 else hint
    up: Floats = principal_axes(_core(capture.positions) @ options.T)[0] @ options
    return -up if capture.axes is not None and lean(capture.axes, up) < 0 else up


def could_be_up(capture: CaptureGeometry, direction: Floats) -> bool:
    """Whether the cameras' right axes are level to within a hillside's slope of `direction`."""
    return capture.axes is None or bool(
        np.linalg.norm(_level_to(capture.axes[:, 0]) @ direction) > 0.85
    )


def lean(axes: Floats, up: Floats) -> float:
    """Positive if cameras stand upright or look down, negative if `up` is really down."""
    return -float((axes[:, 1] + axes[:, 2]).mean(axis=0) @ up)


def upright_share(axes: Floats, up: Floats) -> float:
    """The share of cameras held roughly level, allowing for `up` being a hillside's normal."""
    return float(np.mean((np.abs(axes[:, 0] @ up) < 0.45) & (axes[:, 1] @ up < 0.45)))


def pitches(axes: Floats, up: Floats) -> Floats:
    """Degrees above the horizon."""
    angles: Floats = np.degrees(np.arcsin((axes[:, 2] @ up).clip(-1, 1)))
    return angles


def principal_axes(positions: Floats) -> Floats:
    """Orthonormal rows, from the direction of least spread to that of most."""
    centred = positions - positions.mean(axis=0)
    axes: Floats = np.linalg.eigh(centred.T @ centred)[1].T
    return axes


def robust_principal_axes(positions: Floats) -> Floats:
    """`principal_axes`, unmoved by a few strays."""
    return principal_axes(_core(positions))


def _core(positions: Floats) -> Floats:
    """The positions without the tenth that is furthest out, for the cloud's shape."""
    core = positions
    for _ in range(3):
        offsets = positions - core.mean(axis=0)
        scatter = np.cov(core.T, bias=True)
        precision = np.linalg.pinv(scatter + 1e-9 * np.trace(scatter) * np.eye(len(scatter)))
        remoteness = ((offsets @ precision) * offsets).sum(axis=1)
        limit = np.sort(remoteness)[math.ceil(0.9 * (len(remoteness) - 1))]
        core = positions[remoteness <= limit * (1 + 1e-6)]
    return core


def _level_to(rights: Floats) -> Floats:
    """Orthonormal rows spanning the directions to which most of `rights` are perpendicular."""
    weights = np.ones(len(rights))
    for _ in range(10):
        moments, directions = np.linalg.eigh((rights.T * weights) @ rights / weights.sum())
        weights = 1 / (1 + (rights @ directions[:, 0] / 0.2) ** 2)
    level: Floats = directions.T[moments <= moments[0] + 0.03]
    return level
