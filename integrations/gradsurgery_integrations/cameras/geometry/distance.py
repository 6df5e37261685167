"""Viewing distances: how far each camera is from what it looks at."""

from __future__ import annotations

import numpy as np

from gradsurgery_integrations.cameras.geometry.arrays import (
    Floats,
    blocks,
    distances_between,
    nearest,
    sample_indices,
    spread,
    unit,
)
from gradsurgery_integrations.cameras.geometry.capture import CaptureGeometry

_MEASURED_CAMERAS = 1000
_MEASURED_POINTS = 8000
_HALF_VIEW = 0.5  # tangent; the middle of nearly any lens
_CELLS = 4


def log_depths(capture: CaptureGeometry) -> Floats | None:
    """Log depth, as given or else estimated from the points; None if most cameras have none.

    A camera without a depth takes that of the camera most like it.
    """
    depths = capture.depths
    if depths is not None and np.isfinite(depths).mean() >= 0.5:
        return np.log(_filled(capture, depths))
    if capture.points is None:
        return None
    chosen = sample_indices(len(capture), _MEASURED_CAMERAS)
    points = capture.points[sample_indices(len(capture.points), _MEASURED_POINTS)]
    measure = _clearances if capture.axes is None else _visible_depths
    depths = np.full(len(capture), np.nan)
    for rows in blocks(len(chosen), 32):
        depths[chosen[rows]] = measure(capture.subset(chosen[rows]), points)
    depths[depths == 0] = np.nan
    return np.log(_filled(capture, depths)) if np.isfinite(depths[chosen]).mean() >= 0.5 else None


def log_focus_distances(capture: CaptureGeometry) -> Floats | None:
    """Log distance to the one spot that the cameras surround and face, if there is one."""
    sample = capture.subset(sample_indices(len(capture), 2000))
    focus = _ring_centre(sample.positions) if sample.axes is None else _focus(sample)
    if focus is None:
        return None
    distances = np.linalg.norm(capture.positions - focus, axis=1)
    logs: Floats = np.log(np.maximum(distances, 1e-3 * np.median(distances)))
    return logs


def _filled(capture: CaptureGeometry, depths: Floats) -> Floats:
    missing = np.isnan(depths)
    if not missing.any():
        return depths
    known = np.flatnonzero(~missing)
    known = known[sample_indices(len(known), _MEASURED_CAMERAS)]
    traits = capture.positions / np.median(depths[known])
    if capture.axes is not None:
        traits = np.hstack([traits, capture.axes[:, 2]])
    filled = depths.copy()
    filled[missing] = depths[known][nearest(traits[missing], traits[known])]
    return filled


def _visible_depths(cameras: CaptureGeometry, points: Floats) -> Floats:
    """The median of a coarse depth buffer, which keeps out points hidden behind others."""
    assert cameras.axes is not None
    local = cameras.axes @ points.T - cameras.axes @ cameras.positions[:, :, None]
    x, y, z = local.swapaxes(0, 1)
    camera, point = np.nonzero(np.maximum(np.abs(x), np.abs(y)) < _HALF_VIEW * z)
    depth = z[camera, point]
    column, row = (
        ((side[camera, point] / depth / _HALF_VIEW + 1) * _CELLS / 2)
        .astype(int)
        .clip(0, _CELLS - 1)
        for side in (x, y)
    )
    buffer = np.full(len(cameras) * _CELLS**2, np.inf)
    np.minimum.at(buffer, (camera * _CELLS + row) * _CELLS + column, depth)
    cells = np.sort(buffer.reshape(len(cameras), -1), axis=1)
    medians = cells[np.arange(len(cameras)), np.isfinite(cells).sum(axis=1) // 2]
    return np.where(np.isfinite(medians), medians, np.nan)


def _clearances(cameras: CaptureGeometry, points: Floats) -> Floats:
    """Without a viewing direction: the distance to the nearest points, past any floaters."""
    rank = min(len(points) - 1, max(3, len(points) // 200))
    return np.partition(distances_between(cameras.positions, points), rank, axis=1)[:, rank]


def _focus(capture: CaptureGeometry) -> Floats | None:
    """The point nearest to the lines of sight, if they differ and nearly all pass close to it."""
    assert capture.axes is not None
    positions, forward = capture.positions, capture.axes[:, 2]
    across = np.eye(3) - forward[:, :, None] * forward[:, None, :]
    weights = np.ones(len(positions))
    for _ in range(8):
        system = np.average(across, axis=0, weights=weights)
        fan = np.sqrt(max(np.linalg.eigvalsh(system)[0], 0))  # sine of the sight lines' spread
        if fan < 0.1:
            return None
        target = np.average((across @ positions[:, :, None])[:, :, 0], axis=0, weights=weights)
        focus: Floats = np.linalg.solve(system, target)
        misses = np.arccos((unit(focus - positions) * forward).sum(axis=1).clip(-1, 1))
        weights = 1 / (1 + (misses / 0.2) ** 2) ** 2
    return focus if np.quantile(misses, 0.85) < 0.5 * fan else None


def _ring_centre(positions: Floats) -> Floats | None:
    """The centre of cameras that stand all around it at one distance."""
    centre: Floats = positions.mean(axis=0)
    return centre if surrounds(positions - centre) else None


def surrounds(offsets: Floats) -> bool:
    """Whether cameras at these offsets from a spot stand all around it at one distance."""
    radii = np.linalg.norm(offsets, axis=1)
    directions = unit(offsets)
    around = np.linalg.eigvalsh(np.cov(directions.T, bias=True))[1] > 0.22  # a circle has 0.5
    return bool(len(radii) >= 6 and around and spread(radii) < 0.12 * np.median(radii))
