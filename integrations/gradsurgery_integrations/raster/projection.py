"""EWA projection of 3D Gaussians and its gradient, 16 Gaussians at a time.

`camera` holds the first three rows of the view matrix, then fx, fy, cx, cy, width and height.
"""

import math

import numpy as np

from gradsurgery_integrations._simd.functions import log
from gradsurgery_integrations._simd.kernels import Array, inlined, shared_range, threaded
from gradsurgery_integrations._simd.lanes import (
    WIDTH,
    Lanes,
    at_least,
    at_most,
    ceil,
    floor,
    splat,
    sqrt,
    where,
)
from gradsurgery_integrations._simd.memory import load_columns, store_columns
from gradsurgery_integrations._simd.vectors import Vector, add, cross, dot, keep, mix, rotate, times
from gradsurgery_integrations.raster.layout import BLOCK, GAUSSIANS_PER_TASK, MIN_ALPHA, RECORD

_FX, _FY, _CX, _CY, _WIDTH, _HEIGHT = range(12, 18)
_MAX_EXTENT = 3.33  # standard deviations
_MAX_RADIUS = 2.0**30


def pack_camera(viewmat: Array, intrinsics: Array, width: int, height: int) -> Array:
    (fx, _, cx), (_, fy, cy), _ = intrinsics.tolist()
    return np.array([*viewmat[:3].ravel().tolist(), fx, fy, cx, cy, width, height], np.float32)


@inlined
def _camera_axis(camera: Array, row: int) -> Vector:
    return splat(camera[4 * row]), splat(camera[4 * row + 1]), splat(camera[4 * row + 2])


@inlined
def _screen_axis(camera: Array, axis: int, mean: Vector, inverse_depth: Lanes) -> tuple[Lanes, ...]:
    """Along x or y: the mean's slope, that slope held near the frustum, and the Jacobian's row."""
    focal, centre, size = camera[_FX + axis], camera[_CX + axis], camera[_WIDTH + axis]
    direction = _camera_axis(camera, axis)
    slope = (dot(direction, mean) + camera[4 * axis + 3]) * inverse_depth
    held = at_most(at_least(slope, (-centre - 0.15 * size) / focal), (1.15 * size - centre) / focal)
    zoom = focal * inverse_depth
    return slope, held, mix(zoom, direction, -zoom * held, _camera_axis(camera, 2))


@inlined
def _unit_quaternions(quats: Array, first: int) -> tuple[Lanes, ...]:
    w, x, y, z = load_columns(quats, 4 * first, len(quats) - first, 4)
    shrink = 1.0 / sqrt(w * w + x * x + y * y + z * z)
    return w * shrink, (x * shrink, y * shrink, z * shrink), shrink


@inlined
def _blurred_covariance(u: Vector, v: Vector, eps2d: float) -> tuple[Lanes, ...]:
    """xx, xy, yy, determinant and opacity compensation of [u v]ᵀ[u v] + eps2d·I."""
    xx, yy, normal = dot(u, u), dot(v, v), cross(u, v)
    sharp = dot(normal, normal)  # xx·yy - xy² would cancel for thin Gaussians
    determinant = sharp + eps2d * (xx + yy + eps2d)
    return xx + eps2d, dot(u, v), yy + eps2d, determinant, sqrt(sharp / determinant)


@inlined
def _block_range(centre: Lanes, reach: Lanes, size: float) -> tuple[Lanes, Lanes]:
    """The half-open range of blocks that have a pixel centre within `reach`."""
    reach = reach * 1.001 + 0.001
    first = at_most(at_least(ceil(centre - reach - 0.5), 0.0), size)
    end = at_most(at_least(floor(centre + reach + 0.5), 0.0), size)
    return floor(first * (1 / BLOCK)), where(first < end, ceil(end * (1 / BLOCK)), 0.0)


@threaded
def project(
    counter: Array,
    means: Array,
    quats: Array,
    scales: Array,
    opacities: Array,
    camera: Array,
    near: float,
    far: float,
    radius_clip: float,
    eps2d: float,
    antialiased: bool,
    records: Array,
    means2d: Array,
    radii: Array,
    depths: Array,
    boxes: Array,
) -> None:
    """Fill the last five arrays. A culled or non-finite Gaussian gets zeros in all of them."""
    count, zero = len(means), splat(0.0)
    for start in shared_range(counter, count, GAUSSIANS_PER_TASK):
        for first in range(start, min(start + GAUSSIANS_PER_TASK, count), WIDTH):
            left = count - first
            mean = load_columns(means, 3 * first, left, 3)
            scale = load_columns(scales, 3 * first, left, 3)
            (opacity,) = load_columns(opacities, first, left, 1)
            w, axis, _ = _unit_quaternions(quats, first)
            depth = dot(_camera_axis(camera, 2), mean) + camera[11]
            slope_x, _, row_x = _screen_axis(camera, 0, mean, 1.0 / depth)
            slope_y, _, row_y = _screen_axis(camera, 1, mean, 1.0 / depth)
            u, v = times(rotate(-w, axis, row_x), scale), times(rotate(-w, axis, row_y), scale)
            xx, xy, yy, determinant, compensation = _blurred_covariance(u, v, eps2d)
            if antialiased:
                opacity = opacity * compensation

            x, y = camera[_FX] * slope_x + camera[_CX], camera[_FY] * slope_y + camera[_CY]
            extent = at_most(sqrt(2.0 * log(at_least(opacity * (1 / MIN_ALPHA), 1.0))), _MAX_EXTENT)
            reach_x, reach_y = extent * sqrt(xx), extent * sqrt(yy)
            radius_x, radius_y = (
                at_most(ceil(reach_x), _MAX_RADIUS),
                at_most(ceil(reach_y), _MAX_RADIUS),
            )
            seen = (
                (depth > 0.0) & (depth >= near) & (depth <= far)
                & (determinant > 0.0) & (determinant < math.inf)
                & (opacity > MIN_ALPHA) & (opacity < math.inf)
                & (at_least(radius_x, radius_y) > radius_clip)
                & (x + radius_x > 0.0) & (x - radius_x < camera[_WIDTH])
                & (y + radius_y > 0.0) & (y - radius_y < camera[_HEIGHT])
            )  # fmt: skip

            x, y, depth = where(seen, x, 0.0), where(seen, y, 0.0), where(seen, depth, 0.0)
            inverse = 1.0 / determinant
            a, b = where(seen, yy * inverse, 0.0), where(seen, -xy * inverse, 0.0)
            c, opacity = where(seen, xx * inverse, 0.0), where(seen, opacity, 0.0)
            blank = zero, zero, zero
            record = (x, y, a, b, c, opacity, *blank, depth, *blank, *blank)
            store_columns(records, RECORD * first, left, record)
            store_columns(means2d, 2 * first, left, (x, y))
            store_columns(depths, first, left, (depth,))
            store_columns(
                radii, 2 * first, left, (where(seen, radius_x, 0.0), where(seen, radius_y, 0.0))
            )
            x0, x1 = _block_range(x, where(seen, reach_x, 0.0), camera[_WIDTH])
            y0, y1 = _block_range(y, where(seen, reach_y, 0.0), camera[_HEIGHT])
            store_columns(boxes, 4 * first, left, (x0, y0, where(y1 > 0.0, x1, 0.0), y1))


@threaded
def project_backward(
    counter: Array,
    means: Array,
    quats: Array,
    scales: Array,
    opacities: Array,
    camera: Array,
    eps2d: float,
    antialiased: bool,
    depths: Array,
    d_records: Array,
    d_means2d: Array,
    d_means: Array,
    d_quats: Array,
    d_scales: Array,
    d_opacities: Array,
) -> None:
    """Fill the last four arrays, with zeros for culled Gaussians."""
    count, one = len(means), splat(1.0)
    for start in shared_range(counter, count, GAUSSIANS_PER_TASK):
        for first in range(start, min(start + GAUSSIANS_PER_TASK, count), WIDTH):
            left = count - first
            seen = load_columns(depths, first, left, 1)[0] > 0.0
            _, _, d_a, d_b, d_c, d_opacity, _, _, _, d_depth = load_columns(
                d_records, RECORD * first, left, RECORD
            )[:10]
            d_x, d_y = load_columns(d_means2d, 2 * first, left, 2)
            mean = load_columns(means, 3 * first, left, 3)
            scale = load_columns(scales, 3 * first, left, 3)
            w, axis, shrink = _unit_quaternions(quats, first)
            forward = _camera_axis(camera, 2)
            inverse_depth = 1.0 / (dot(forward, mean) + camera[11])
            slope_x, held_x, row_x = _screen_axis(camera, 0, mean, inverse_depth)
            slope_y, held_y, row_y = _screen_axis(camera, 1, mean, inverse_depth)
            local_x, local_y = rotate(-w, axis, row_x), rotate(-w, axis, row_y)
            u, v = times(local_x, scale), times(local_y, scale)
            xx, xy, yy, determinant, compensation = _blurred_covariance(u, v, eps2d)

            # Twice the gradient of the symmetric covariance: -2 · conic · d_conic · conic.
            inverse = 1.0 / determinant
            a, b, c = yy * inverse, -xy * inverse, xx * inverse
            d_xx = -2.0 * (a * a * d_a + a * b * d_b + b * b * d_c)
            d_yy = -2.0 * (b * b * d_a + b * c * d_b + c * c * d_c)
            d_xy = -2.0 * b * (a * d_a + c * d_c) - (a * c + b * b) * d_b
            if antialiased:
                (opacity,) = load_columns(opacities, first, left, 1)
                pull = d_opacity * opacity / (compensation + 1e-6)
                lost = eps2d * (xx + yy - eps2d) * inverse  # 1 - compensation²
                d_xx += pull * (lost * a - eps2d * inverse)
                d_yy += pull * (lost * c - eps2d * inverse)
                d_xy += pull * lost * b
                d_opacity = d_opacity * compensation
            store_columns(d_opacities, first, left, (where(seen, d_opacity, 0.0),))

            d_u, d_v = mix(d_xx, u, d_xy, v), mix(d_xy, u, d_yy, v)
            d_scale = add(times(d_u, local_x), times(d_v, local_y))
            store_columns(d_scales, 3 * first, left, keep(seen, d_scale))

            # A unit quaternion's gradient is twice its product with the torque on the local axes.
            d_local_x, d_local_y = times(d_u, scale), times(d_v, scale)
            gain = shrink + shrink
            torque = mix(gain, cross(d_local_x, local_x), gain, cross(d_local_y, local_y))
            d_axis = keep(seen, mix(w, torque, one, cross(axis, torque)))
            store_columns(d_quats, 4 * first, left, (where(seen, -dot(axis, torque), 0.0), *d_axis))

            local_forward = rotate(-w, axis, forward)
            tilt_x = dot(d_local_x, local_forward) * inverse_depth
            tilt_y = dot(d_local_y, local_forward) * inverse_depth
            d_slope_x = camera[_FX] * (d_x - where(held_x == slope_x, tilt_x, 0.0))
            d_slope_y = camera[_FY] * (d_y - where(held_y == slope_y, tilt_y, 0.0))
            shrinkage = d_slope_x * slope_x + d_slope_y * slope_y + dot(d_u, u) + dot(d_v, v)
            sideways = mix(d_slope_x, _camera_axis(camera, 0), d_slope_y, _camera_axis(camera, 1))
            d_mean = mix(inverse_depth, sideways, d_depth - shrinkage * inverse_depth, forward)
            store_columns(d_means, 3 * first, left, keep(seen, d_mean))
