"""L1, SSIM and PSNR as 3DGS defines them, with an optional mask."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gradsurgery._kernels import triton_runs_on
from gradsurgery_integrations.losses import cpu, generic

_MAX_TRITON_VALUES = 2**29  # its offsets into four planes are int32


def photometric_loss(
    render: Tensor, target: Tensor, mask: Tensor | None = None, ssim_weight: float = 0.2
) -> Tensor:
    """(1 - ssim_weight)·L1 + ssim_weight·(1 - SSIM) of two H x W x 3 images in 0..1.

    SSIM has an 11x11 Gaussian window (sigma 1.5) and zero padding. `mask` is a bool H x W tensor,
    True where a pixel is to be used. The others count as padding and are left out of the mean.

    Float32 runs in numba kernels on a CPU, and in Triton kernels from compute capability 8 on.
    Float64 and other devices use torch operations. Half precision is computed in float32.

    >>> photometric_loss(torch.zeros(8, 8, 3).double(), torch.ones(8, 8, 3), ssim_weight=0).item()
    1.0
    """
    if not 0 <= ssim_weight <= 1:
        raise ValueError(f"ssim_weight must be from 0 to 1, got {ssim_weight}")
    render, target, count = _prepare(render, target, mask)
    options = mask, count, float(ssim_weight), torch.is_grad_enabled()
    return _blended_mean(render, target, *options)


def ssim(render: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Mean structural similarity, as in `photometric_loss`."""
    return 1 - photometric_loss(render, target, mask, ssim_weight=1.0)


def psnr(render: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Peak signal-to-noise ratio in dB, for a peak of 1. Equal images give infinity."""
    render, target, count = _prepare(render, target, mask)
    return -10 * torch.log10((render - target).square().sum() / count)


def _prepare(
    render: Tensor, target: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | int]:
    """Both images in at least float32 with unused pixels zeroed, and the count of used values."""
    if (
        render.ndim != 3
        or render.shape[2] != 3
        or render.shape != target.shape
        or not render.numel()
    ):
        raise ValueError(
            f"render and target must both be H x W x 3, "
            f"got {list(render.shape)} and {list(target.shape)}"
        )
    if not (render.is_floating_point() and target.is_floating_point()):
        raise ValueError(f"images must be floats in 0..1, got {render.dtype} and {target.dtype}")
    if target.device != render.device:
        raise ValueError(f"render is on {render.device} but target is on {target.device}")
    dtype = torch.float64 if torch.float64 in (render.dtype, target.dtype) else torch.float32
    render, target = render.to(dtype), target.to(dtype)
    if mask is None:
        return render, target, render.numel()
    if mask.dtype != torch.bool or mask.shape != render.shape[:2] or mask.device != render.device:
        raise ValueError(
            f"mask must be bool {list(render.shape[:2])} on {render.device}, "
            f"got {mask.dtype} {list(mask.shape)} on {mask.device}"
        )
    used = mask[..., None]
    return render.where(used, 0.0), target.where(used, 0.0), (3 * mask.sum()).clamp_min(1)


def _backend(image: Tensor) -> ModuleType:
    if image.dtype != torch.float32:
        return generic
    if image.is_cuda and image.numel() < _MAX_TRITON_VALUES and triton_runs_on(image.device):
        from gradsurgery_integrations.losses import cuda

        return cuda
    return cpu if image.is_cpu else generic


class _BlendedMean(torch.autograd.Function):
    """The loss as an autograd node. It makes the gradient with the value, and keeps only that."""

    @staticmethod
    def forward(
        ctx: Any,
        render: Tensor,
        target: Tensor,
        mask: Tensor | None,
        count: Tensor | int,
        ssim_weight: float,
        recording: bool,
    ) -> Tensor:
        backend = _backend(render)
        for_render, for_target = (recording and needed for needed in ctx.needs_input_grad[:2])
        options = mask, 1 - ssim_weight, ssim_weight
        value, d_render = backend.blended_sum(render, target, *options, for_render)
        d_target = backend.blended_sum(target, render, *options, True)[1] if for_target else None
        ctx.save_for_backward(d_render, d_target)
        ctx.count = count
        return value / count  # type: ignore[no-any-return]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_mean: Tensor) -> tuple[Tensor | None, ...]:
        scale = d_mean / ctx.count
        d_render, d_target = (
            None if saved is None else saved * scale for saved in ctx.saved_tensors
        )
        return d_render, d_target, None, None, None, None


_blended_mean: Callable[..., Tensor] = _BlendedMean.apply
