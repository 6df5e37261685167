"""Which way is up, in a world that does not say."""

import numpy as np

from .arrays import Floats, unit
from .capture import Capture


def estimate_up(capture: Capture) -> Floats:
    """Up from how the cameras are held; from positions alone, their thinnest direction."""
    if capture.axes is None:
        return principal_axes(capture.positions)[0]
    right, down, forward = capture.axes.swapaxes(0, 1)
    up = np.linalg.eigh(right.T @ right)[1][:, 0]
    return unit(-up * np.sign((down + forward).mean(axis=0) @ up or 1))


def principal_axes(positions: Floats) -> Floats:
    """Orthonormal rows, from the direction of least spread to that of most."""
    centred = positions - positions.mean(axis=0)
    axes: Floats = np.linalg.eigh(centred.T @ centred)[1].T
    return axes
