"""The L1 and SSIM sums and their gradient as numba kernels.

An image is [height, 3·width], so a horizontal neighbour is three values away. Each row is blurred
down the columns into a zero-padded line, then along that line.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gradsurgery_integrations._simd.kernels import (
    Array,
    as_array,
    inlined,
    new_array,
    shared_range,
    threaded,
)
from gradsurgery_integrations._simd.lanes import WIDTH, Lanes, absolute, splat, total, where
from gradsurgery_integrations._simd.memory import load, load_columns, store, store_columns
from gradsurgery_integrations.losses.formula import RADIUS, WINDOW, ssim_and_slopes

_WINDOW = WINDOW.astype(np.float32)
_ROWS_PER_TASK = 14
_ssim_and_slopes: Callable[..., tuple[Lanes, ...]] = inlined(ssim_and_slopes)


def blended_sum(
    x: Tensor, y: Tensor, mask: Tensor | None, l1: float, ssim: float, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Σ l1·|x - y| + ssim·(1 - SSIM) over the values in use, and its gradient by x."""
    height, length = x.shape[0], 3 * x.shape[1]
    images = as_array(x).reshape(height, length), as_array(y).reshape(height, length)
    weights = (
        np.ones((1, length), np.float32)
        if mask is None
        else as_array(mask).repeat(3, 1).astype(np.float32)
    )
    padded = -(-length // WIDTH) * WIDTH
    lines = new_array(-(-height // _ROWS_PER_TASK), 4, padded + 2 * WIDTH)
    lines.fill(0)
    slopes, row_sums = new_array(height, 3, padded), np.empty(height)
    _sum_rows(*images, weights, l1, ssim, lines, slopes, row_sums)
    value = torch.scalar_tensor(row_sums.sum(), dtype=torch.float32, device="cpu")
    if not with_gradient:
        return value, None
    gradient = new_array(height, length)
    _differentiate_rows(*images, l1, ssim, lines, slopes, gradient)
    return value, torch.from_numpy(gradient.reshape(x.shape))


@inlined
def _read(image: Array, row: int, at: int) -> Lanes:
    length = image.shape[1]
    return load_columns(image, row * length + at, length - at, 1)[0]


@inlined
def _blur_along(line: Array, at: int) -> Lanes:
    centre = WIDTH + at
    blurred = _WINDOW[RADIUS] * load(line, centre)
    for tap in range(1, RADIUS + 1):
        blurred += _WINDOW[RADIUS + tap] * (
            load(line, centre - 3 * tap) + load(line, centre + 3 * tap)
        )
    return blurred


@threaded
def _sum_rows(
    counter: Array,
    x: Array,
    y: Array,
    weights: Array,
    l1: float,
    ssim: float,
    lines: Array,
    slopes: Array,
    row_sums: Array,
) -> None:
    height, length = x.shape
    for task in shared_range(counter, len(lines), 1):
        line_x, line_y, line_squares, line_product = (
            lines[task, 0],
            lines[task, 1],
            lines[task, 2],
            lines[task, 3],
        )
        for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, height)):
            for at in range(0, length, WIDTH):
                mean_x = mean_y = squares = product = splat(0.0)
                for other in range(max(row - RADIUS, 0), min(row + RADIUS + 1, height)):
                    a, b, tap = (
                        _read(x, other, at),
                        _read(y, other, at),
                        _WINDOW[other - row + RADIUS],
                    )
                    mean_x += tap * a
                    mean_y += tap * b
                    squares += tap * (a * a + b * b)
                    product += tap * (a * b)
                store(line_x, WIDTH + at, mean_x)
                store(line_y, WIDTH + at, mean_y)
                store(line_squares, WIDTH + at, squares)
                store(line_product, WIDTH + at, product)
            loss = splat(0.0)
            for at in range(0, length, WIDTH):
                similarity, by_mean, by_squares, by_product = _ssim_and_slopes(
                    _blur_along(line_x, at),
                    _blur_along(line_y, at),
                    _blur_along(line_squares, at),
                    _blur_along(line_product, at),
                )
                weight = _read(weights, min(row, len(weights) - 1), at)
                loss += weight * (
                    l1 * absolute(_read(x, row, at) - _read(y, row, at)) + ssim * (1.0 - similarity)
                )
                store(slopes[row, 0], at, weight * by_mean)
                store(slopes[row, 1], at, weight * by_squares)
                store(slopes[row, 2], at, weight * by_product)
            row_sums[row] = total(loss)


@threaded
def _differentiate_rows(
    counter: Array,
    x: Array,
    y: Array,
    l1: float,
    ssim: float,
    lines: Array,
    slopes: Array,
    gradient: Array,
) -> None:
    height, length = x.shape
    for task in shared_range(counter, len(lines), 1):
        line_mean, line_squares, line_product = lines[task, 0], lines[task, 1], lines[task, 2]
        for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, height)):
            for at in range(0, length, WIDTH):
                by_mean = by_squares = by_product = splat(0.0)
                for other in range(max(row - RADIUS, 0), min(row + RADIUS + 1, height)):
                    tap = _WINDOW[other - row + RADIUS]
                    by_mean += tap * load(slopes[other, 0], at)
                    by_squares += tap * load(slopes[other, 1], at)
                    by_product += tap * load(slopes[other, 2], at)
                store(line_mean, WIDTH + at, by_mean)
                store(line_squares, WIDTH + at, by_squares)
                store(line_product, WIDTH + at, by_product)
            for at in range(0, length, WIDTH):
                a, b = _read(x, row, at), _read(y, row, at)
                slope = (
                    _blur_along(line_mean, at)
                    + a * _blur_along(line_squares, at)
                    + b * _blur_along(line_product, at)
                )
                sign = where(a > b, l1, where(a < b, -l1, 0.0))
                store_columns(
                    gradient, row * length + at, length - at, (sign - (2 * ssim) * slope,)
                )
