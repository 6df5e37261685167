"""`gsplat.rasterization` for CPU and CUDA tensors."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradsurgery_integrations._simd.kernels import Array, as_array
from gradsurgery_integrations.raster import checks
from gradsurgery_integrations.raster.binning import bin_by_tile
from gradsurgery_integrations.raster.composite_op import BinnedView, composite
from gradsurgery_integrations.raster.layout import CONIC, DEPTH, OPACITY, RECORD
from gradsurgery_integrations.raster.project_op import ProjectionSettings, project


def rasterization(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor | tuple[Tensor, Tensor],
    viewmats: Tensor,
    Ks: Tensor,
    width: int,
    height: int,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    radius_clip: float = 0.0,
    eps2d: float = 0.3,
    sh_degree: int | None = None,
    packed: bool = True,
    tile_size: int = 16,
    backgrounds: Tensor | None = None,
    render_mode: str = "RGB",
    sparse_grad: bool = False,
    absgrad: bool = False,
    rasterize_mode: str = "classic",
    **options: Any,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Render N Gaussians from C cameras, differentiably.

    The arguments are those of `gsplat.rasterization` (1.5.3), which CUDA tensors are passed to.
    Beyond gsplat, `colors` may be the pair `(sh0, shN)` that trainers keep, which saves
    concatenating it, and `backgrounds` works with `packed=True`.

    Returns colours [C, height, width, 3], alphas [C, height, width, 1] and gsplat's `info`.

    >>> means, quats = torch.tensor([[0.0, 0, 2]]), torch.tensor([[1.0, 0, 0, 0]])
    >>> scales, opacities, colors = torch.full((1, 3), 0.1), torch.ones(1), torch.ones(1, 3)
    >>> viewmats, Ks = torch.eye(4)[None], torch.tensor([[[60.0, 0, 32], [0, 60, 24], [0, 0, 1]]])
    >>> rasterization(means, quats, scales, opacities, colors, viewmats, Ks, 64, 48)[0].shape
    torch.Size([1, 48, 64, 3])

    **On a CPU:**

    - Tensors are float32 without batch dimensions. `colors` is RGB, [N, 3] or [C, N, 3], or with
      `sh_degree` from 0 to 3 it is [N, K, 3]. Cameras are pinholes, and get no gradient.
    - `near_plane`, `far_plane`, `radius_clip`, `eps2d`, `packed`, `absgrad` and `rasterize_mode`
      are as in gsplat. Any other argument that is not at its default raises a ValueError.
    - `info` lacks only gsplat's tile lists. `means2d` is in the autograd graph and receives
      `.absgrad`, so gsplat's strategies work unchanged.
    - Compositing follows gsplat's CUDA kernels: pixel centres at +0.5, alpha capped at 0.999 and
      skipped below 1/255, and a pixel ends before its transmittance would reach 1e-4.
    - A Gaussian with a mean, rotation, scale or opacity that is not finite is culled. A NaN colour
      shows in the pixels that it covers.
    - Results are the same bit for bit on every run and thread count, on one kind of CPU. It uses
      `torch.get_num_threads()` threads, up to `NUMBA_NUM_THREADS`, and one in a forked process.
    - The first call compiles the kernels, which are then cached on disk.
    - The limits are 2²⁴ Gaussians, 32,768 pixels a side, and 2²⁸ overlaps of Gaussians and tiles.
    """
    if rasterize_mode not in ("classic", "antialiased"):
        raise ValueError(
            f"rasterize_mode must be 'classic' or 'antialiased', got {rasterize_mode!r}"
        )
    options.update(tile_size=tile_size, render_mode=render_mode, sparse_grad=sparse_grad)
    if means.is_cuda:
        joined = torch.cat(colors, 1) if isinstance(colors, tuple) else colors
        return _with_gsplat(
            means, quats, scales, opacities, joined, viewmats, Ks, width, height,
            near_plane, far_plane, radius_clip, eps2d, sh_degree, packed=packed,
            backgrounds=backgrounds, absgrad=absgrad, rasterize_mode=rasterize_mode, **options,
        )  # fmt: skip

    colors, higher = colors if isinstance(colors, tuple) else (colors, None)
    width, height = operator.index(width), operator.index(height)
    checks.refuse_unsupported(options)
    checks.check_gaussians(means, quats, scales, opacities)
    checks.check_cameras(viewmats, Ks, width, height)
    checks.check_colors(colors, higher, sh_degree, len(viewmats), len(means))
    if not eps2d >= 0:
        raise ValueError(f"eps2d must be at least 0, got {eps2d}")
    if backgrounds is None:
        backgrounds = means.new_zeros(len(viewmats), 3)
    checks.check_tensor("backgrounds", backgrounds, len(viewmats), 3)

    settings = ProjectionSettings(
        as_array(viewmats).copy(), as_array(Ks).copy(), width, height,
        float(near_plane), float(far_plane), float(radius_clip), float(eps2d),
        rasterize_mode == "antialiased", None if sh_degree is None else int(sh_degree), packed,
    )  # fmt: skip
    projected = project(settings, means, quats, scales, opacities, colors, higher)
    means2d, records, radii, packed_rows, boxes, depths = projected
    binned_views = [_binned(*view, width, height) for view in zip(boxes, depths, strict=True)]
    images, alphas = composite(
        means2d, records, backgrounds, binned_views, packed_rows, width, height, absgrad
    )
    info = _per_gaussian_info(records, packed_rows)
    info.update(means2d=means2d, radii=torch.from_numpy(radii), width=width, height=height)
    info.update(
        n_batches=1, n_cameras=len(viewmats), n_gaussians=len(means), binned_views=binned_views
    )
    return images, alphas, info


def _binned(boxes: Array, depths: Array, width: int, height: int) -> BinnedView:
    lists = bin_by_tile(boxes, depths, width, height)
    return BinnedView(boxes, lists, np.zeros(len(lists.rows), np.int32))


def _per_gaussian_info(records: Tensor, packed_rows: Array | None) -> dict[str, Any]:
    info: dict[str, Any] = dict.fromkeys(("batch_ids", "camera_ids", "gaussian_ids"))
    if packed_rows is not None:
        cameras = packed_rows // max(records.shape[1], 1)
        ids = np.zeros_like(cameras), cameras, packed_rows - cameras * records.shape[1]
        info = dict(zip(info, map(torch.from_numpy, ids), strict=True))
        records = records.view(-1, RECORD).index_select(0, torch.from_numpy(packed_rows))
    conics = records[..., CONIC : CONIC + 3]
    return info | {
        "conics": conics,
        "opacities": records[..., OPACITY],
        "depths": records[..., DEPTH],
    }


def _with_gsplat(
    *arguments: Any, packed: bool, backgrounds: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    import gsplat

    # gsplat 1.5.3 rejects every shape of backgrounds in packed mode, so they are blended here.
    inside = None if packed else backgrounds
    images, alphas, info = gsplat.rasterization(
        *arguments, packed=packed, backgrounds=inside, **options
    )
    if packed and backgrounds is not None and options["render_mode"].startswith("RGB"):
        depth_channels = images.shape[-1] - backgrounds.shape[-1]
        behind = torch.nn.functional.pad(backgrounds, (0, depth_channels))
        images = torch.addcmul(images, 1 - alphas, behind[..., None, None, :])
    info["n_gaussians"] = arguments[0].shape[-2]
    return images, alphas, info
