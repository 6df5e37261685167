"""gsplat's rasterization on any device: numba kernels on the CPU, gsplat itself on CUDA."""

from .coverage import pixel_counts
from .render import rasterization

__all__ = ["pixel_counts", "rasterization"]
