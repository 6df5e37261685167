"""gsplat's rasterization on any device: numba kernels on the CPU, gsplat itself on CUDA."""

from gradsurgery_integrations.raster.coverage import pixel_counts
from gradsurgery_integrations.raster.render import rasterization

__all__ = ["pixel_counts", "rasterization"]
