"""The number of pixels that each Gaussian coloured, which Pixel-GS weights its statistics by."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def pixel_counts(info: dict[str, Any]) -> Tensor:
    """The number of pixels that each Gaussian contributed to, as float32 [C, N].

    `info` comes from `rasterization`, or from `gsplat.rasterization` with `packed=False`.
    """
    if "binned_views" not in info:
        return _from_gsplat(info)
    counts = [
        np.bincount(view.lists.rows, view.pixel_counts, info["n_gaussians"])
        for view in info["binned_views"]
    ]
    return torch.from_numpy(np.array(counts, np.float32))


def _from_gsplat(info: dict[str, Any]) -> Tensor:
    packed = info["gaussian_ids"] is not None
    if packed and "n_gaussians" not in info:
        raise ValueError(
            "gsplat's packed info lacks the number of Gaussians; set info['n_gaussians']"
        )
    from gradsurgery_integrations.raster.coverage_cuda import (
        count_pixels,
    )  # needs Triton, which comes with CUDA builds of torch

    counts = count_pixels(info).float()
    if not packed:
        return counts
    dense = counts.new_zeros(info["n_cameras"], info["n_gaussians"])
    dense[info["camera_ids"], info["gaussian_ids"]] = counts
    return dense
