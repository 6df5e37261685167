"""How many pixels each Gaussian coloured, which Pixel-GS weights its statistics by."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def pixel_counts(info: dict[str, Any]) -> Tensor:
    """The number of pixels that each Gaussian contributed to, as float32 [C, N]."""
    counts = [
        np.bincount(frame.lists.rows, frame.pixel_counts, info["n_gaussians"])
        for frame in info["frames"]
    ]
    return torch.from_numpy(np.array(counts, np.float32))
