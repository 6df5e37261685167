"""View-dependent colour from spherical harmonics up to degree 3, and its gradient.

One Gaussian is shaded at a time, with a lane for each of the 15 directional harmonics. Each of
them is a product of three affine functions of the direction, so all lanes run the same code.

`base` and `rest` are flat arrays of degree-0 and higher coefficients, with a stride per Gaussian.
They may be two tensors or two views of one.
"""

import math

import numpy as np

from gradsurgery_integrations._simd.kernels import Array, inlined, shared_range, threaded
from gradsurgery_integrations._simd.lanes import WIDTH, Lanes, lane, sqrt, where
from gradsurgery_integrations._simd.memory import (
    load,
    load_columns,
    prefetch,
    store_columns,
    totals,
)
from gradsurgery_integrations._simd.vectors import add, dot, keep, mix
from gradsurgery_integrations.raster.layout import COLOR, GAUSSIANS_PER_TASK, RECORD

MAX_DEGREE = 3
_CONSTANT = np.float32(0.5 / math.sqrt(math.pi))
_LOOKAHEAD = 12


def _factor_table() -> Array:
    """[factor, (x, y, z, 1), harmonic], in gsplat's order and signs."""
    x, y, z, one = np.eye(4)
    r3, r5 = math.sqrt(3), math.sqrt(5)
    harmonics = [  # sign times 4π·(normalisation)², and the factors
        (-3, y, one, one),
        (3, z, one, one),
        (-3, x, one, one),
        (15, x, y, one),
        (-15, y, z, one),
        (5 / 4, r3 * z - one, r3 * z + one, one),
        (-15, x, z, one),
        (15 / 4, x - y, x + y, one),
        (-35 / 8, y, r3 * x - y, r3 * x + y),
        (105, x, y, z),
        (-21 / 8, y, r5 * z - one, r5 * z + one),
        (7 / 4, z, r5 * z - r3 * one, r5 * z + r3 * one),
        (-21 / 8, x, r5 * z - one, r5 * z + one),
        (105 / 4, z, x - y, x + y),
        (-35 / 8, x, x - r3 * y, x + r3 * y),
    ]
    table = np.zeros((3, 4, WIDTH), np.float32)
    for index, (weight, first, second, third) in enumerate(harmonics):
        norm = math.copysign(math.sqrt(abs(weight) / (4 * math.pi)), weight)
        table[:, :, index] = norm * first, second, third
    return table


_FACTORS = _factor_table()


@inlined
def _term(factor: int, variable: int) -> Lanes:
    return load(_FACTORS, (4 * factor + variable) * WIDTH)


@inlined
def _factor(index: int, x: float, y: float, z: float) -> Lanes:
    return _term(index, 3) + _term(index, 0) * x + _term(index, 1) * y + _term(index, 2) * z


@inlined
def _directions(means: Array, first: int, eye: Array) -> tuple[Lanes, ...]:
    """Unit vectors from the eye to 16 Gaussians, and the inverse distances."""
    x, y, z = load_columns(means, 3 * first, len(means) - first, 3)
    x, y, z = x - eye[0], y - eye[1], z - eye[2]
    shrink = 1.0 / sqrt(x * x + y * y + z * z)
    return x * shrink, y * shrink, z * shrink, shrink


@inlined
def _store_directions(means: Array, eye: Array, start: int, end: int, directions: Array) -> None:
    for first in range(start, end, WIDTH):
        store_columns(directions, 4 * first, end - first, _directions(means, first, eye))


@inlined
def _factors(directions: Array, row: int) -> tuple[Lanes, Lanes, Lanes]:
    x, y, z = directions[row, 0], directions[row, 1], directions[row, 2]
    return _factor(0, x, y, z), _factor(1, x, y, z), _factor(2, x, y, z)


@inlined
def _list_visible(depths: Array, start: int, end: int, rows: Array) -> int:
    """Fill `rows` from `start` on and return where they end. A branch would be mispredicted."""
    found = start
    for row in range(start, end):
        rows[found] = row
        found += depths[row] > 0
    return found


@inlined
def _load_rgb(array: Array, offset: int) -> Lanes:
    return load_columns(array, offset, 3, 1)[0]


@inlined
def _prefetch_rest(rest: Array, offset: int, used: int) -> None:
    for line in range(0, 3 * used, WIDTH):
        prefetch(rest, offset + line)


@threaded
def shade(
    counter: Array,
    means: Array,
    eye: Array,
    base: Array,
    base_stride: int,
    rest: Array,
    rest_stride: int,
    used: int,
    depths: Array,
    rows: Array,
    directions: Array,
    records: Array,
) -> None:
    """Write the colour of each visible Gaussian from its first `used` directional harmonics."""
    for start in shared_range(counter, len(means), GAUSSIANS_PER_TASK):
        end = min(start + GAUSSIANS_PER_TASK, len(means))
        _store_directions(means, eye, start, end, directions)
        listed = _list_visible(depths, start, end, rows)
        for index in range(start, listed):
            _prefetch_rest(rest, rows[min(index + _LOOKAHEAD, listed - 1)] * rest_stride, used)
            row = rows[index]
            f0, f1, f2 = _factors(directions, row)
            basis = f0 * f1 * f2
            red, green, blue = load_columns(rest, row * rest_stride, used, 3)
            color = _CONSTANT * _load_rgb(base, row * base_stride) + 0.5
            color += totals((basis * red, basis * green, basis * blue))
            store_columns(records, RECORD * row + COLOR, 3, (where(color < 0.0, 0.0, color),))


@threaded
def shade_backward(
    counter: Array,
    means: Array,
    eye: Array,
    base_stride: int,
    rest: Array,
    rest_stride: int,
    used: int,
    depths: Array,
    rows: Array,
    directions: Array,
    d_directions: Array,
    records: Array,
    d_records: Array,
    d_base: Array,
    d_rest: Array,
    d_means: Array,
) -> None:
    """Fill `d_base` and `d_rest`, and add the view direction's share to `d_means`."""
    for start in shared_range(counter, len(means), GAUSSIANS_PER_TASK):
        end = min(start + GAUSSIANS_PER_TASK, len(means))
        d_base[start * base_stride : end * base_stride].fill(0)
        if rest_stride != base_stride or len(d_rest) == len(d_base):  # not a view of d_base
            d_rest[start * rest_stride : end * rest_stride].fill(0)
        _store_directions(means, eye, start, end, directions)
        listed = _list_visible(depths, start, end, rows)
        for index in range(start, listed):
            _prefetch_rest(rest, rows[min(index + _LOOKAHEAD, listed - 1)] * rest_stride, used)
            row = rows[index]
            clamped = _load_rgb(records, RECORD * row + COLOR) == 0.0
            d_color = where(clamped, 0.0, _load_rgb(d_records, RECORD * row + COLOR))
            store_columns(d_base, row * base_stride, 3, (_CONSTANT * d_color,))
            if used == 0:
                continue
            d_red, d_green, d_blue = lane(d_color, 0), lane(d_color, 1), lane(d_color, 2)
            f0, f1, f2 = _factors(directions, row)
            basis = f0 * f1 * f2
            red, green, blue = load_columns(rest, row * rest_stride, used, 3)
            store_columns(
                d_rest, row * rest_stride, used, (basis * d_red, basis * d_green, basis * d_blue)
            )
            d_basis = red * d_red + green * d_green + blue * d_blue
            d_factors = d_basis * (f1 * f2), d_basis * (f0 * f2), d_basis * (f0 * f1)
            d_direction = totals((_along(0, d_factors), _along(1, d_factors), _along(2, d_factors)))
            store_columns(d_directions, 4 * row, 3, (d_direction,))
        if used > 0:
            for first in range(start, end, WIDTH):
                _add_to_means(means, eye, depths, d_directions, first, d_means)


@inlined
def _along(variable: int, d_factors: tuple[Lanes, Lanes, Lanes]) -> Lanes:
    d0, d1, d2 = d_factors
    return d0 * _term(0, variable) + d1 * _term(1, variable) + d2 * _term(2, variable)


@inlined
def _add_to_means(
    means: Array, eye: Array, depths: Array, d_directions: Array, first: int, d_means: Array
) -> None:
    left = len(means) - first
    seen = load_columns(depths, first, left, 1)[0] > 0.0
    x, y, z, shrink = _directions(means, first, eye)
    d_x, d_y, d_z, _ = load_columns(d_directions, 4 * first, left, 4)
    tangent = mix(shrink, (d_x, d_y, d_z), -shrink * dot((d_x, d_y, d_z), (x, y, z)), (x, y, z))
    before = load_columns(d_means, 3 * first, left, 3)
    store_columns(d_means, 3 * first, left, add(before, keep(seen, tangent)))
