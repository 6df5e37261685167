"""Checks of the CPU rasterizer's arguments, since its kernels check no bounds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradsurgery_integrations.raster.harmonics import MAX_DEGREE

MAX_SIDE = 2**15
MAX_GAUSSIANS = 2**24  # list positions are held as float32

# gsplat's other arguments, which the CPU takes at their defaults only.
_GSPLAT_DEFAULTS = {
    "tile_size": 16,
    "render_mode": "RGB",
    "sparse_grad": False,
    "channel_chunk": 32,
    "distributed": False,
    "camera_model": "pinhole",
    "segmented": False,
    "covars": None,
    "with_ut": False,
    "with_eval3d": False,
    "radial_coeffs": None,
    "tangential_coeffs": None,
    "thin_prism_coeffs": None,
    "ftheta_coeffs": None,
    "rolling_shutter": "GLOBAL",
    "viewmats_rs": None,
}


def refuse_unsupported(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _GSPLAT_DEFAULTS:
            raise TypeError(f"rasterization() got an unexpected keyword argument {name!r}")
        default = _GSPLAT_DEFAULTS[name]
        given = getattr(value, "name", value) if name == "rolling_shutter" else value
        if given is not default and (default is None or given != default):
            raise ValueError(
                f"the CPU rasterizer supports only {name}={default!r}; others need CUDA"
            )


def check_tensor(name: str, tensor: Any, *shape: int | str) -> None:
    """A string in `shape` stands for any size."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype != torch.float32 or not tensor.is_cpu:
        raise ValueError(
            f"{name} must be float32 on the CPU (or everything on CUDA), "
            f"got {tensor.dtype} on {tensor.device}"
        )
    sizes = zip(shape, tensor.shape, strict=False)
    if tensor.ndim != len(shape) or any(
        want != got for want, got in sizes if isinstance(want, int)
    ):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{expected}], got {list(tensor.shape)}")


def check_gaussians(means: Tensor, quats: Tensor, scales: Tensor, opacities: Tensor) -> None:
    check_tensor("means", means, "N", 3)
    count = len(means)
    if count > MAX_GAUSSIANS:
        raise ValueError(
            f"the CPU rasterizer takes at most {MAX_GAUSSIANS:,} Gaussians, got {count:,}"
        )
    check_tensor("quats", quats, count, 4)
    check_tensor("scales", scales, count, 3)
    check_tensor("opacities", opacities, count)


def check_cameras(viewmats: Tensor, intrinsics: Tensor, width: int, height: int) -> None:
    check_tensor("viewmats", viewmats, "C", 4, 4)
    check_tensor("Ks", intrinsics, len(viewmats), 3, 3)
    if len(viewmats) == 0:
        raise ValueError("viewmats must hold at least one camera")
    for name, tensor in (("viewmats", viewmats), ("Ks", intrinsics)):
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"the CPU rasterizer has no gradient for {name}; detach it")
        if not np.isfinite(tensor.detach().numpy()).all():
            raise ValueError(f"{name} must be finite")
    if not (1 <= width <= MAX_SIDE and 1 <= height <= MAX_SIDE):
        raise ValueError(f"width and height must be from 1 to {MAX_SIDE}, got {width} and {height}")


def check_colors(
    colors: Tensor, higher: Tensor | None, sh_degree: int | None, cameras: int, count: int
) -> None:
    if sh_degree is None:
        if higher is not None:
            raise ValueError("colors given as (sh0, shN) need an sh_degree")
        per_camera = (cameras,) if getattr(colors, "ndim", 2) == 3 else ()
        check_tensor("colors without sh_degree", colors, *per_camera, count, 3)
        return
    if sh_degree not in range(MAX_DEGREE + 1):
        raise ValueError(f"sh_degree must be None or 0 to {MAX_DEGREE} on the CPU, got {sh_degree}")
    check_tensor("colors", colors, count, "K" if higher is None else 1, 3)
    bases = colors.shape[1]
    if higher is not None:
        check_tensor("the second tensor of colors", higher, count, "K", 3)
        bases += higher.shape[1]
    needed = (sh_degree + 1) ** 2
    if bases < needed:
        raise ValueError(f"sh_degree={sh_degree} needs {needed} bases in colors, got {bases}")
