"""The convex solids that the city is made of, and where a ray meets one."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit
from numpy.typing import NDArray

Vector = tuple[float, float, float]

# Shapes, each filling a bounding box. A gable's ridge runs along the named axis.
BOX, GABLE_X, GABLE_Y, ELLIPSOID = range(4)
# Surfaces.
PLAIN, MASONRY, RIBBON, CURTAIN, TILES, LEAVES, CABIN = range(7)

SOLID = np.dtype(
    [("shape", "i8"), ("surface", "i8")]
    + [(name, "f8") for name in ("x", "y", "z", "half_x", "half_y", "half_z")]
    + [(name, "f8") for name in ("red", "green", "blue")]
)
MISS = 1e30

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    return cast(_Function, njit(nogil=True, fastmath=True, error_model="numpy")(function))


def corners(solids: NDArray[np.void]) -> NDArray[np.float64]:
    """The bounding boxes' corners, as 8 x N x 3."""
    centres = np.column_stack([solids[axis] for axis in "xyz"])
    halves = np.column_stack([solids[f"half_{axis}"] for axis in "xyz"])
    signs = np.array([(x, y, z) for x in (-1.0, 1.0) for y in (-1.0, 1.0) for z in (-1.0, 1.0)])
    return np.asarray(centres + signs[:, None] * halves)


@kernel
def to_unit(solid: Any, point: Vector) -> Vector:
    """A point in the frame where the solid's box is -1..1."""
    return (
        (point[0] - solid.x) / solid.half_x,
        (point[1] - solid.y) / solid.half_y,
        (point[2] - solid.z) / solid.half_z,
    )


@kernel
def sphere_span(o: Vector, d: Vector) -> tuple[float, float]:
    """Where the ray `o + t d` enters and leaves the unit sphere."""
    a = d[0] * d[0] + d[1] * d[1] + d[2] * d[2]
    b = o[0] * d[0] + o[1] * d[1] + o[2] * d[2]
    discriminant = b * b - a * (o[0] * o[0] + o[1] * o[1] + o[2] * o[2] - 1.0)
    if discriminant < 0.0:
        return MISS, -MISS
    root = math.sqrt(discriminant)
    return (-b - root) / a, (-b + root) / a


@kernel
def _clip(near: float, far: float, o: float, d: float, half: float) -> tuple[float, float]:
    """Narrow a ray's span to where |o + t d| <= half."""
    inverse = 1.0 / (d if abs(d) > 1e-12 else 1e-12)
    middle, reach = -o * inverse, half * abs(inverse)
    return max(near, middle - reach), min(far, middle + reach)


@kernel
def intersect(solid: Any, origin: Vector, direction: Vector) -> float:
    """The ray parameter at which it enters the solid, or MISS."""
    o = to_unit(solid, origin)
    d = (direction[0] / solid.half_x, direction[1] / solid.half_y, direction[2] / solid.half_z)
    if solid.shape == ELLIPSOID:
        near, far = sphere_span(o, d)
    else:
        near, far = _clip(-MISS, MISS, o[0], d[0], 1.0)
        near, far = _clip(near, far, o[1], d[1], 1.0)
        near, far = _clip(near, far, o[2], d[2], 1.0)
        if solid.shape != BOX:  # under both slopes: -5 <= z ± 2 across <= 1
            across, step = (o[1], d[1]) if solid.shape == GABLE_X else (o[0], d[0])
            near, far = _clip(near, far, o[2] + 2.0 * across + 2.0, d[2] + 2.0 * step, 3.0)
            near, far = _clip(near, far, o[2] - 2.0 * across + 2.0, d[2] - 2.0 * step, 3.0)
    return near if near <= far and far > 0.0 else MISS


@kernel
def normal_at(solid: Any, unit: Vector) -> Vector:
    """The outward normal at a surface point, which is given in the solid's unit frame."""
    x, y, z = unit
    on_face = 1.0 - 1e-6
    if solid.shape != ELLIPSOID:
        if abs(x) > on_face:
            return x, 0.0, 0.0
        if abs(y) > on_face:
            return 0.0, y, 0.0
        if abs(z) > on_face:
            return 0.0, 0.0, z
        x = math.copysign(2.0, x) if solid.shape == GABLE_Y else 0.0
        y = math.copysign(2.0, y) if solid.shape == GABLE_X else 0.0
        z = 1.0
    x, y, z = x / solid.half_x, y / solid.half_y, z / solid.half_z
    length = math.sqrt(x * x + y * y + z * z)
    return x / length, y / length, z / length
