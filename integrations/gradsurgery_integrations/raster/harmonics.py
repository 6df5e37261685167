"""View-dependent colour from spherical harmonics up to degree 3, and its gradient.

One Gaussian is shaded at a time, with a lane for each of the 15 directional harmonics. Each of
them is a product of three affine functions of the direction, so all lanes run the same code.

`base` and `rest` are flat arrays of degree-0 and higher coefficients, with a stride per Gaussian.
They may be two tensors or two views of one.
"""

import math

import numpy as np

from .layout import COLOR, GAUSSIANS_PER_TASK
from .simd.kernels import Array, inlined, shared_range, threaded
from .simd.lanes import WIDTH, Lanes, total
from .simd.memory import load, load_columns, store_columns

MAX_DEGREE = 3
_CONSTANT = np.float32(0.5 / math.sqrt(math.pi))
_HALF, _ZERO = np.float32(0.5), np.float32(0)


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
    for lane, (weight, first, second, third) in enumerate(harmonics):
        norm = math.copysign(math.sqrt(abs(weight) / (4 * math.pi)), weight)
        table[:, :, lane] = norm * first, second, third
    return table


_FACTORS = _factor_table()


@inlined
def _term(factor: int, variable: int) -> Lanes:
    return load(_FACTORS, (4 * factor + variable) * WIDTH)


@inlined
def _factor(index: int, x: float, y: float, z: float) -> Lanes:
    return _term(index, 3) + _term(index, 0) * x + _term(index, 1) * y + _term(index, 2) * z


@inlined
def _direction(means: Array, row: int, eye: Array) -> tuple[float, float, float, float]:
    x, y, z = means[row, 0] - eye[0], means[row, 1] - eye[1], means[row, 2] - eye[2]
    shrink = np.float32(1) / np.sqrt(x * x + y * y + z * z)
    return x * shrink, y * shrink, z * shrink, shrink


@inlined
def _visible_rows(depths: Array, start: int, rows: Array) -> int:
    """List a task's visible Gaussians, without a branch that would be mispredicted."""
    found = 0
    for row in range(start, min(start + GAUSSIANS_PER_TASK, len(depths))):
        rows[start + found] = row
        found += depths[row] > 0
    return found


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
    records: Array,
) -> None:
    """Write the colour of each visible Gaussian from its first `used` directional harmonics."""
    for start in shared_range(counter, len(means), GAUSSIANS_PER_TASK):
        for index in range(start, start + _visible_rows(depths, start, rows)):
            row = rows[index]
            x, y, z, _ = _direction(means, row, eye)
            basis = _factor(0, x, y, z) * _factor(1, x, y, z) * _factor(2, x, y, z)
            red, green, blue = load_columns(rest, row * rest_stride, used, 3)
            directional = total(basis * red), total(basis * green), total(basis * blue)
            for channel in range(3):
                color = _CONSTANT * base[row * base_stride + channel] + directional[channel] + _HALF
                records[row, COLOR + channel] = _ZERO if color < _ZERO else color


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
    records: Array,
    d_records: Array,
    d_base: Array,
    d_rest: Array,
    d_means: Array,
) -> None:
    """Fill `d_base` and `d_rest`, and add the view direction's share to `d_means`."""
    for start in shared_range(counter, len(means), GAUSSIANS_PER_TASK):
        end = start + GAUSSIANS_PER_TASK
        d_base[start * base_stride : end * base_stride].fill(0)
        if rest_stride != base_stride or len(d_rest) == len(d_base):  # not a view of d_base
            d_rest[start * rest_stride : end * rest_stride].fill(0)
        for index in range(start, start + _visible_rows(depths, start, rows)):
            row = rows[index]
            d_red = d_records[row, COLOR] * np.float32(records[row, COLOR] != 0)
            d_green = d_records[row, COLOR + 1] * np.float32(records[row, COLOR + 1] != 0)
            d_blue = d_records[row, COLOR + 2] * np.float32(records[row, COLOR + 2] != 0)
            d_base[row * base_stride] = _CONSTANT * d_red
            d_base[row * base_stride + 1] = _CONSTANT * d_green
            d_base[row * base_stride + 2] = _CONSTANT * d_blue
            if used == 0:
                continue
            x, y, z, shrink = _direction(means, row, eye)
            f0, f1, f2 = _factor(0, x, y, z), _factor(1, x, y, z), _factor(2, x, y, z)
            basis = f0 * f1 * f2
            red, green, blue = load_columns(rest, row * rest_stride, used, 3)
            store_columns(
                d_rest, row * rest_stride, used, (basis * d_red, basis * d_green, basis * d_blue)
            )

            d_basis = red * d_red + green * d_green + blue * d_blue
            d0, d1, d2 = d_basis * f1 * f2, d_basis * f0 * f2, d_basis * f0 * f1
            d_x = total(d0 * _term(0, 0) + d1 * _term(1, 0) + d2 * _term(2, 0))
            d_y = total(d0 * _term(0, 1) + d1 * _term(1, 1) + d2 * _term(2, 1))
            d_z = total(d0 * _term(0, 2) + d1 * _term(1, 2) + d2 * _term(2, 2))
            radial = d_x * x + d_y * y + d_z * z
            d_means[row, 0] += (d_x - radial * x) * shrink
            d_means[row, 1] += (d_y - radial * y) * shrink
            d_means[row, 2] += (d_z - radial * z) * shrink
