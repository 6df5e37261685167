"""SSIM at one pixel. It is plain arithmetic, so it serves torch, numba and Triton."""

import functools

import numpy as np
import torch

RADIUS = 5
_bell = np.exp(-(np.arange(-RADIUS, RADIUS + 1) ** 2) / (2 * 1.5**2))
WINDOW = _bell / _bell.sum()


@functools.cache
def window_on(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Kept on the device, since a copy from the host would wait for it."""
    return torch.tensor(WINDOW, dtype=dtype, device=device)


# Triton would try to compile annotations.
def ssim_and_slopes(mean_x, mean_y, squares, product):  # type: ignore[no-untyped-def]
    """From the window means of x, y, x² + y² and xy: SSIM and three slopes.

    Its derivative by an x in the window is that x's weight times 2·(first + x·second + y·third).
    """
    c1, c2 = 0.01**2, 0.03**2
    cross, power = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    luminance_norm, contrast_norm = power + c1, squares - power + c2
    luminance = (2.0 * cross + c1) / luminance_norm
    contrast = (2.0 * (product - cross) + c2) / contrast_norm
    by_product = luminance / contrast_norm
    by_squares = -by_product * contrast
    by_luminance = contrast * (mean_y - luminance * mean_x) / luminance_norm
    by_mean = by_luminance - mean_x * by_squares - mean_y * by_product
    return luminance * contrast, by_mean, by_squares, by_product
