"""Proposals for dividing cameras into a lower and an upper layer, in any direction."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradsurgery_integrations.cameras.auto.gap import Gap, Height, doubted
from gradsurgery_integrations.cameras.geometry.arrays import (
    Floats,
    neighbours,
    sample_indices,
    unit,
)
from gradsurgery_integrations.cameras.geometry.capture import CaptureGeometry
from gradsurgery_integrations.cameras.geometry.clustering import fewest_cameras
from gradsurgery_integrations.cameras.geometry.vertical import (
    estimate_up,
    pitches,
    robust_principal_axes,
)

_TRIALS = 60
_REFINED = 12


def propose_gaps(capture: CaptureGeometry, up: Floats | None = None) -> list[Gap]:
    """Different divisions of the cameras, the clearest first; only along `up` if it is given."""
    if len(capture) < 2 * fewest_cameras(len(capture)):
        return []
    proposals = [*_along(Height(up), capture.positions)] if up is not None else _search(capture)
    distinct: dict[bytes, Gap] = {}
    for gap in sorted(proposals, key=lambda gap: -gap.merit):
        direction = b"" if gap.height.floor is None else b"floor"
        distinct.setdefault(direction + (gap.above ^ gap.above[0]).tobytes(), gap)
    return list(distinct.values())


def _search(capture: CaptureGeometry) -> list[Gap]:
    positions = capture.positions
    up = estimate_up(capture)
    proposals = [*_along(Height(up), positions)]
    terrain = _terrain(capture, up)
    if terrain is not None:
        proposals += _along(terrain, positions)
    normals = np.vstack([up, robust_principal_axes(positions), _trial_normals(positions)])
    clarities = _clarity_of_cuts(np.sort(normals @ positions.T, axis=1)).max(axis=1)
    for normal in normals[np.argsort(-clarities, kind="stable")[:_REFINED]]:
        proposals += (_tilted(gap, positions) for gap in _along(Height(normal), positions))
    return proposals


def _trial_normals(positions: Floats) -> Floats:
    """Normals of planes through a few cameras, and of lines through two, towards the rest."""
    generator = np.random.default_rng(0)
    some = positions[sample_indices(len(positions), 400)]
    a, b, c = some[generator.integers(len(some), size=(3, _TRIALS))]
    patches = some[neighbours(some, 10)]
    patches = patches - patches.mean(axis=1, keepdims=True)
    moments, axes = np.linalg.eigh(patches.swapaxes(1, 2) @ patches)
    # The flattest and the straightest patches find a thin layer that is a small minority.
    flat = np.argsort(moments[:, 0] / (moments[:, 1] + 1e-6 * moments[:, 2] + 1e-300))[:20]
    straight = np.argsort(moments[:, 1] / (moments[:, 2] + 1e-300))[:20]
    starts = np.vstack([a, some[straight]])
    lines = np.vstack([unit(b - a), axes[straight, :, 2]])
    towards = np.cross(lines, np.cross(some.mean(axis=0) - starts, lines))
    return unit(np.vstack([np.cross(b - a, c - a), axes[flat, :, 0], towards]))


def _terrain(capture: CaptureGeometry, up: Floats) -> Height | None:
    """Height above the cameras that look level, which follow the ground over hills."""
    if capture.axes is None:
        return None
    ground = capture.positions[pitches(capture.axes, up) > -15]
    if not 10 <= len(ground) <= len(capture) - 3:
        return None
    ground = ground[sample_indices(len(ground), 500)]
    heights = ground @ up
    level = ground - np.outer(heights, up)
    return Height(up, level + np.outer(np.median(heights[neighbours(level, 4)], axis=1), up))


def _clarity_of_cuts(ordered: Floats) -> Floats:
    """`Gap.clarity`, near enough, for a cut before each entry of each sorted row."""
    count = ordered.shape[1]
    fewest = fewest_cameras(count)
    below = np.arange(fewest, count - fewest + 1)
    above = count - below

    def lower(share: float) -> Floats:
        return ordered[:, np.rint(share * (below - 1)).astype(int)]

    def upper(share: float) -> Floats:
        return ordered[:, below + np.rint(share * (above - 1)).astype(int)]

    rise = upper(0.5) - lower(0.5)
    rise[rise <= 0] = np.inf
    thinner = np.minimum(
        doubted((lower(0.75) - lower(0.25)) / 1.35 / rise, below),
        doubted((upper(0.75) - upper(0.25)) / 1.35 / rise, above),
    )
    clarity = np.zeros_like(ordered)
    clarity[:, below] = (upper(0.1) - lower(0.9)) / rise / thinner
    return clarity


def _along(height: Height, positions: Floats) -> Iterator[Gap]:
    """The clearest few gaps in one measure of height."""
    heights = height.of(positions)
    ordered = np.sort(heights)
    clarity = _clarity_of_cuts(ordered[None])[0]
    for _ in range(3):
        best = int(clarity.argmax())
        if clarity[best] < 1.5:
            return
        clarity[int(0.8 * best) : best + 1 + (len(ordered) - best) // 5] = 0
        gap = _settled(height, heights, _between(ordered[:best], ordered[best:]), positions)
        if gap is not None:
            yield gap


def _between(lower: Floats, upper: Floats) -> float:
    return float(np.quantile(lower, 0.85) + np.quantile(upper, 0.15)) / 2


def _settled(height: Height, heights: Floats, cut: float, positions: Floats) -> Gap | None:
    """Move the cut to where both layers are equally many of their spreads away."""
    rounding = 1e-6 * np.median(np.linalg.norm(positions, axis=1))
    for moves_left in (2, 1, 0):
        gap = Gap(height, heights, cut)
        if min(map(len, gap.layers)) < fewest_cameras(len(heights)) or gap.rise <= rounding:
            return None
        if moves_left:
            lower, upper = (thickness + 0.07 for thickness in gap.thicknesses)
            cut = float(np.median(gap.layers[0])) + gap.rise * lower / (lower + upper)
    return gap


def _tilted(gap: Gap, positions: Floats) -> Gap:
    """Turn the direction to make the layers thinner (Fisher's discriminant), while that helps."""
    for _ in range(3):
        scatter, centres = 1e-4 * gap.rise**2 * np.eye(3), []
        for members, heights, thickness in zip(
            (~gap.above, gap.above), gap.layers, gap.thicknesses
        ):
            scale = float(doubted(np.array(thickness), np.array(len(heights))))
            core = positions[members][np.abs(heights - np.median(heights)) <= 3 * scale * gap.rise]
            scatter += np.cov(core.T, bias=True) / scale**2
            centres.append(core.mean(axis=0))
        scatter += 1e-12 * np.trace(scatter) * np.eye(3)
        up = unit(np.linalg.solve(scatter, centres[1] - centres[0]))
        heights = positions @ up
        cut = _between(heights[~gap.above], heights[gap.above])
        tilted = _settled(Height(up), heights, cut, positions)
        if tilted is None or tilted.clarity <= gap.clarity:
            break
        gap = tilted
    return gap
