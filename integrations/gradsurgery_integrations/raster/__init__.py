"""gsplat's rasterization on any device: numba kernels on the CPU, gsplat itself on CUDA.

The CPU kernels use a 16-lane vector type that LLVM maps to the CPU's registers. Visible Gaussians
are sorted by depth once and listed per 32 x 32 tile. Each thread takes whole tiles, and a Gaussian
visits only those 4 x 4 pixel blocks that it reaches and that are not yet opaque. The backward pass
writes one gradient per list entry and sums them in list order, so threads cannot change the result.
"""

from gradsurgery_integrations.raster.coverage import pixel_counts
from gradsurgery_integrations.raster.render import rasterization

__all__ = ["pixel_counts", "rasterization"]
