"""One view's settings in the forks' terms, and what they are in gsplat's."""

from typing import Any

import torch
from torch import Tensor

_NEAR_PLANE = 0.2
_BLUR = 0.3


class GaussianRasterizationSettings:
    """Inria's settings. Those after `debug` are a fork's each, and tell which fork is calling."""

    def __init__(
        self,
        *,
        image_height: int,
        image_width: int,
        tanfovx: float,
        tanfovy: float,
        bg: Tensor,
        scale_modifier: float,
        viewmatrix: Tensor,
        projmatrix: Tensor,
        sh_degree: int,
        campos: Tensor,
        prefiltered: bool,
        debug: bool = False,
        antialiasing: bool | None = None,
        kernel_size: float | None = None,
        subpixel_offset: Tensor | None = None,
        **others: Any,
    ) -> None:
        self.counts_pixels = "depth_threshold" in others  # Pixel-GS evaluates with it at None
        self.depth_threshold: float | None = others.pop("depth_threshold", None)
        if others:
            raise NotImplementedError(
                f"this fork's rasterizer takes {sorted(others)}, which the CPU stand-in lacks"
            )
        if subpixel_offset is not None and subpixel_offset.any():
            raise NotImplementedError("the CPU stand-in has no subpixel offsets: drop --ray_jitter")
        self.image_height, self.image_width, self.bg = image_height, image_width, bg
        self.viewmatrix, self.projmatrix = viewmatrix, projmatrix
        self.scale_modifier, self.sh_degree = scale_modifier, sh_degree
        self.antialiasing, self.kernel_size = antialiasing, kernel_size

    def half_size(self) -> Tensor:
        """Pixels per unit of normalised device coordinates, in x and y."""
        return torch.tensor([self.image_width / 2, self.image_height / 2])

    def depths(self, points: Tensor) -> Tensor:
        return points @ self.viewmatrix[:3, 2] + self.viewmatrix[3, 2]

    def for_gsplat(self) -> dict[str, Any]:
        # Both matrices are transposed, and the second is the first times the projection.
        projection = torch.linalg.solve(self.viewmatrix.double(), self.projmatrix.double()).T
        intrinsics = torch.eye(3)
        intrinsics[:2] = (projection[:2, :3] + projection[3, :3]) * self.half_size()[:, None]
        compensated = self.antialiasing or self.kernel_size is not None
        return {
            "viewmats": self.viewmatrix.T[None],
            "Ks": intrinsics[None],
            "width": self.image_width,
            "height": self.image_height,
            "near_plane": _NEAR_PLANE,
            "eps2d": _BLUR if self.kernel_size is None else self.kernel_size,
            "rasterize_mode": "antialiased" if compensated else "classic",
            "absgrad": self.kernel_size is not None,
            "packed": False,
        }
