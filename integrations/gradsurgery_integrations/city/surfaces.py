"""The unlit colour of each kind of surface, and of the sky."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsurgery_integrations.city.solids import (
    CABIN,
    CURTAIN,
    LEAVES,
    MASONRY,
    PLAIN,
    TILES,
    Vector,
    kernel,
)

STOREY = 3.2
TEXELS_PER_METRE = 8
_BRICK, _COURSE, _GRAIN = 0.12, 0.08, 0.1
HAZE = (0.80, 0.86, 0.90)
_SIGNS = ((0.70, 0.22, 0.20), (0.18, 0.45, 0.38), (0.20, 0.33, 0.58), (0.88, 0.66, 0.22))


@kernel
def mix(a: Vector, b: Vector, share: float) -> Vector:
    t = min(max(share, 0.0), 1.0)
    return a[0] + t * (b[0] - a[0]), a[1] + t * (b[1] - a[1]), a[2] + t * (b[2] - a[2])


@kernel
def _random(a: float, b: float) -> float:
    """A fixed pseudo-random number in 0..1 for a pair of whole numbers."""
    bits = (int(a) * 73856093 + int(b) * 19349663) & 0xFFFFFF
    return (((bits ^ (bits >> 11)) * 2654435761 >> 12) & 0xFFFF) / 65536.0


@kernel
def _wave(phase: float) -> float:
    """Nearly a sine of period 1, at a fraction of the cost."""
    t = 2.0 * (phase - math.floor(phase)) - 1.0
    return 4.0 * t * (1.0 - abs(t))


@kernel
def _mottle(x: float, y: float, z: float) -> float:
    """Smooth blotches in -1..1, about half a unit across."""
    first = _wave(x + 0.3 * _wave(0.7 * y + 0.4 * z)) * _wave(0.9 * z + 0.3 * _wave(0.6 * x))
    return 0.6 * first + 0.4 * _wave(0.8 * y + 0.5 * z + 0.35 * _wave(0.45 * x - 0.8 * z))


@kernel
def grain(point: Vector, spacing: float) -> float:
    """A factor on a surface's colour: bricks and slabs, finer than an aerial view's pixels.

    It fades where rays lie too far apart to average it, at a `spacing` in metres.
    """
    course = math.floor(point[2] / _COURSE + 0.37)
    x = math.floor(point[0] / _BRICK + 0.5 * course + 0.13)
    y = math.floor(point[1] / _BRICK + 0.5 * course + 0.29)
    resolved = min(max(2.0 - 4.0 * spacing / _COURSE, 0.0), 1.0)
    return 1.0 + _GRAIN * resolved * (2.0 * _random(x + 977.0 * course, y * 1.0) - 1.0)


@kernel
def sky_color(point: Vector) -> Vector:
    x, y, z = point
    clear = mix(HAZE, (0.42, 0.62, 0.88), z / 55.0)
    cloud = min(1.0, max(0.0, 1.6 * _mottle(x / 120.0, y / 120.0, z / 40.0) - 0.2))
    return mix(clear, (0.96, 0.96, 0.97), cloud * min(1.0, z / 20.0))


@kernel
def ground_color(ground: NDArray[np.uint8], point: Vector) -> Vector:
    rows, columns = ground.shape[0], ground.shape[1]
    row = min(max(int(point[1] * TEXELS_PER_METRE + rows / 2), 0), rows - 1)
    column = min(max(int(point[0] * TEXELS_PER_METRE + columns / 2), 0), columns - 1)
    return ground[row, column, 0] / 255, ground[row, column, 1] / 255, ground[row, column, 2] / 255


@kernel
def _facade(solid: Any, wall: Vector, along: float, length: float, height: float) -> Vector:
    """`along` and `height` are metres from the wall's lower corner."""
    bays = max(1.0, math.floor(length / 3.0 + 0.5))
    column, storey = along / length * bays, height / STOREY
    bay, floor = math.floor(column), math.floor(storey)
    u, v = abs(column - bay - 0.5), storey - floor
    trim = mix(wall, (0.95, 0.94, 0.90), 0.6)
    if height > 2.0 * solid.half_z - 0.5:
        return trim
    identity = 7.0 * solid.x + 131.0 * solid.y
    shine = _random(identity + bay, floor * 1.0)
    glass = mix((0.20, 0.27, 0.35), (0.42, 0.55, 0.66), 0.55 * shine + 0.45 * v)
    if solid.surface == CURTAIN:
        return wall if u > 0.44 or v < 0.2 else mix(glass, (0.35, 0.60, 0.78), 0.6)
    if floor == 0:  # shops
        if v > 0.76 and min(along, length - along) > 0.5:
            return _SIGNS[int(4.0 * _random(identity, 99.0))]
        return glass if u < 0.36 and 0.14 < v < 0.7 else mix(wall, (0.3, 0.3, 0.3), 0.25)
    if solid.surface == MASONRY:
        if u < 0.21 and 0.3 < v < 0.8:
            return glass
        return trim if u < 0.26 and 0.23 < v < 0.85 else wall
    return glass if 0.35 < v < 0.8 and min(along, length - along) > 0.6 else wall


@kernel
def solid_color(solid: Any, point: Vector, normal: Vector) -> Vector:
    paint = (solid.red, solid.green, solid.blue)
    x, y, z = point[0] - solid.x, point[1] - solid.y, point[2] - solid.z
    if solid.surface == PLAIN:
        return paint
    if solid.surface == LEAVES:
        blotch = _mottle(point[0] / 1.7, point[1] / 1.7, point[2] / 1.7)
        return mix(paint, (0.10, 0.20, 0.10), 0.2 + 0.2 * blotch)
    if solid.surface == TILES:
        return mix(paint, (0.2, 0.17, 0.16), 0.08 + 0.05 * _wave(z / 0.9))
    if solid.surface == CABIN:
        return paint if z > 0.7 * solid.half_z else (0.18, 0.24, 0.30)
    if normal[2] > 0.5:  # a flat roof inside its parapet
        is_parapet = min(solid.half_x - abs(x), solid.half_y - abs(y)) < 0.55
        return mix(paint, (0.93, 0.92, 0.88) if is_parapet else (0.45, 0.45, 0.47), 0.7)
    along, half = (y, solid.half_y) if abs(normal[0]) > 0.5 else (x, solid.half_x)
    return _facade(solid, paint, along + half, 2.0 * half, z + solid.half_z)
