"""Three-dimensional vectors, one per lane."""

from gradsurgery_integrations._simd.kernels import inlined
from gradsurgery_integrations._simd.lanes import Lanes, splat, where

Vector = tuple[Lanes, Lanes, Lanes]


@inlined
def add(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@inlined
def dot(a: Vector, b: Vector) -> Lanes:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def times(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@inlined
def mix(s: Lanes, a: Vector, t: Lanes, b: Vector) -> Vector:
    return s * a[0] + t * b[0], s * a[1] + t * b[1], s * a[2] + t * b[2]


@inlined
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inlined
def rotate(w: Lanes, axis: Vector, v: Vector) -> Vector:
    """`v` turned by the unit quaternion (w, axis)."""
    once = cross(axis, v)
    return add(v, mix(w + w, once, splat(2.0), cross(axis, once)))


@inlined
def keep(seen: Lanes, v: Vector) -> Vector:
    return where(seen, v[0], 0.0), where(seen, v[1], 0.0), where(seen, v[2], 0.0)
