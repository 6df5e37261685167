"""SSIM at one pixel. It is plain arithmetic, so it serves tensors and compiled lanes alike."""

from typing import Any

import numpy as np

RADIUS = 5
_bell = np.exp(-(np.arange(-RADIUS, RADIUS + 1) ** 2) / (2 * 1.5**2))
WINDOW = _bell / _bell.sum()
_C1, _C2 = 0.01**2, 0.03**2


def ssim_and_slopes(
    mean_x: Any, mean_y: Any, squares: Any, product: Any
) -> tuple[Any, Any, Any, Any]:
    """From the window means of x, y, x² + y² and xy: SSIM and three slopes.

    Its derivative by an x in the window is that x's weight times 2·(first + x·second + y·third).
    """
    cross, power = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    luminance_norm, contrast_norm = power + _C1, squares - power + _C2
    luminance = (2.0 * cross + _C1) / luminance_norm
    contrast = (2.0 * (product - cross) + _C2) / contrast_norm
    by_product = luminance / contrast_norm
    by_squares = -by_product * contrast
    by_luminance = contrast * (mean_y - luminance * mean_x) / luminance_norm
    by_mean = by_luminance - mean_x * by_squares - mean_y * by_product
    return luminance * contrast, by_mean, by_squares, by_product
