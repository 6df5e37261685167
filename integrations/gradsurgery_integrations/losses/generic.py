"""The L1 and SSIM sums and their gradient in torch operations, for what the kernels do not take."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from gradsurgery_integrations.losses.formula import RADIUS, ssim_and_slopes, window_on


def blended_sum(
    x: Tensor, y: Tensor, mask: Tensor | None, l1: float, ssim: float, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Σ l1·|x - y| + ssim·(1 - SSIM) over the values in use, and its gradient by x."""
    x, y = x.permute(2, 0, 1).contiguous(), y.permute(2, 0, 1).contiguous()
    moments = _blur(torch.stack([x, y, (x * x).addcmul_(y, y), x * y]))
    similarity, *slopes = ssim_and_slopes(*moments)  # type: ignore[no-untyped-call]
    difference = x - y
    dissimilarity = 1 - similarity if mask is None else (1 - similarity) * mask
    value = torch.add(ssim * dissimilarity.sum(), torch.linalg.vector_norm(difference, 1), alpha=l1)
    if not with_gradient:
        return value, None
    stacked = torch.stack(slopes)
    by_mean, by_squares, by_product = _blur(stacked if mask is None else stacked.mul_(mask))
    gradient = by_mean.addcmul_(x, by_squares).addcmul_(y, by_product).mul_(-2 * ssim)
    return value, gradient.add_(difference.sign_(), alpha=l1).permute(1, 2, 0)


def _blur(maps: Tensor) -> Tensor:
    channels = 3 * len(maps)
    taps = window_on(maps.device, maps.dtype).repeat(channels)
    planes = maps.view(1, channels, *maps.shape[2:])
    with torch.autocast(maps.device.type, enabled=False):
        planes = conv2d(planes, taps.view(channels, 1, 1, -1), padding=(0, RADIUS), groups=channels)
        planes = conv2d(planes, taps.view(channels, 1, -1, 1), padding=(RADIUS, 0), groups=channels)
    return planes.view_as(maps)
