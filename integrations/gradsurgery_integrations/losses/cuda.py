"""The L1 and SSIM sums and their gradient in four Triton launches.

Each blur is two passes over the flat image: down the columns, then along the rows.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradsurgery_integrations.losses.formula import ssim_and_slopes, window_on

_BLOCK = 512
_ssim_and_slopes = triton.jit(ssim_and_slopes)
_kernel = triton.jit(do_not_specialize=["size", "length"])  # one compilation for all image sizes


def blended_sum(
    x: Tensor, y: Tensor, mask: Tensor | None, l1: float, ssim: float, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Σ l1·|x - y| + ssim·(1 - SSIM) over the values in use, and its gradient by x."""
    x, y = x.contiguous(), y.contiguous()
    used = x if mask is None else mask.contiguous().view(torch.uint8)
    grid = (triton.cdiv(x.numel(), _BLOCK),)
    shared = window_on(x.device, x.dtype), x.numel(), 3 * x.shape[1], _BLOCK
    columns, slopes, sums = x.new_empty(4, x.numel()), x.new_empty(3, x.numel()), x.new_empty(grid)
    with torch.cuda.device_of(x):
        _blur_moments_down[grid](x, y, columns, *shared)
        _sum_along[grid](x, y, used, mask is not None, columns, slopes, sums, l1, ssim, *shared)
        if not with_gradient:
            return sums.sum(), None
        gradient = torch.empty_like(x)
        _blur_slopes_down[(*grid, 3)](slopes, columns, *shared)
        _differentiate_along[grid](x, y, columns, gradient, l1, ssim, *shared)
    return sums.sum(), gradient


@triton.jit
def _blur_along(plane, window, at, size, length):
    column = at % length
    blurred = tl.zeros(at.shape, tl.float32)
    for tap in tl.static_range(11):
        step = 3 * (tap - 5)
        inside = (at < size) & (column + step >= 0) & (column + step < length)
        blurred += tl.load(window + tap) * tl.load(plane + at + step, inside, other=0.0)
    return blurred


@_kernel
def _blur_moments_down(x, y, columns, window, size, length, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    mean_x = tl.zeros(at.shape, tl.float32)
    mean_y, squares, product = mean_x, mean_x, mean_x
    for tap in tl.static_range(11):
        other = at + (tap - 5) * length
        inside = (other >= 0) & (other < size)
        a, b = tl.load(x + other, inside, other=0.0), tl.load(y + other, inside, other=0.0)
        weight = tl.load(window + tap)
        mean_x += weight * a
        mean_y += weight * b
        squares += weight * (a * a + b * b)
        product += weight * (a * b)
    tl.store(columns + at, mean_x, at < size)
    tl.store(columns + size + at, mean_y, at < size)
    tl.store(columns + 2 * size + at, squares, at < size)
    tl.store(columns + 3 * size + at, product, at < size)


@_kernel
def _sum_along(
    x, y, used, masked: tl.constexpr, columns, slopes, sums, l1, ssim,
    window, size, length, block: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0) * block + tl.arange(0, block)
    inside = at < size
    similarity, by_mean, by_squares, by_product = _ssim_and_slopes(
        _blur_along(columns, window, at, size, length),
        _blur_along(columns + size, window, at, size, length),
        _blur_along(columns + 2 * size, window, at, size, length),
        _blur_along(columns + 3 * size, window, at, size, length),
    )
    counted = inside
    if masked:
        counted = tl.load(used + at // 3, inside, other=0) != 0
    difference = tl.load(x + at, inside, other=0.0) - tl.load(y + at, inside, other=0.0)
    loss = l1 * tl.abs(difference) + ssim * (1.0 - similarity)
    tl.store(sums + tl.program_id(0), tl.sum(tl.where(counted, loss, 0.0), 0))
    tl.store(slopes + at, tl.where(counted, by_mean, 0.0), inside)
    tl.store(slopes + size + at, tl.where(counted, by_squares, 0.0), inside)
    tl.store(slopes + 2 * size + at, tl.where(counted, by_product, 0.0), inside)


@_kernel
def _blur_slopes_down(slopes, columns, window, size, length, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    plane = tl.program_id(1) * size
    blurred = tl.zeros(at.shape, tl.float32)
    for tap in tl.static_range(11):
        other = at + (tap - 5) * length
        inside = (other >= 0) & (other < size)
        blurred += tl.load(window + tap) * tl.load(slopes + plane + other, inside, other=0.0)
    tl.store(columns + plane + at, blurred, at < size)


@_kernel
def _differentiate_along(
    x, y, columns, gradient, l1, ssim, window, size, length, block: tl.constexpr
):
    at = tl.program_id(0) * block + tl.arange(0, block)
    a, b = tl.load(x + at, at < size, other=0.0), tl.load(y + at, at < size, other=0.0)
    slope = _blur_along(columns, window, at, size, length)
    slope += a * _blur_along(columns + size, window, at, size, length)
    slope += b * _blur_along(columns + 2 * size, window, at, size, length)
    sign = tl.where(a > b, 1.0, tl.where(a < b, -1.0, 0.0))
    tl.store(gradient + at, l1 * sign - 2.0 * ssim * slope, at < size)
