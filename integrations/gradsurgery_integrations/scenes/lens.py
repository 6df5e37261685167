"""Camera calibration, and the warp that removes a lens's distortion."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pycolmap
import torch
from numpy.typing import NDArray

Size = tuple[int, int]  # width, height

PANORAMA = "EQUIRECTANGULAR"


@dataclass(frozen=True)
class Lens:
    """A pinhole, plus the distortion coefficients of one of COLMAP's camera models."""

    width: float
    height: float
    fx: float
    fy: float
    cx: float
    cy: float
    model: str = "PINHOLE"
    distortion: tuple[float, ...] = ()
    radial8: float = 0.0  # nerfstudio's k4, the r^8 term that no COLMAP pinhole model has

    def __post_init__(self) -> None:
        positive = (self.width, self.height, self.fx, self.fy)
        total = sum((*positive, self.cx, self.cy, *self.distortion, self.radial8))
        if not math.isfinite(total) or min(positive) <= 0:
            raise ValueError(
                "the calibration must be finite, with a positive size and focal length; found size "
                f"{self.width:g}x{self.height:g}, focal length ({self.fx:g}, {self.fy:g}), "
                f"centre ({self.cx:g}, {self.cy:g}) and distortion {self.distortion}"
            )

    @classmethod
    def panorama(cls, width: float, height: float) -> "Lens":
        """A stand-in for a 360-degree camera, whose pose is usable though its image is not."""
        return cls(width, height, width / math.tau, width / math.tau, 0, 0, PANORAMA)

    @property
    def is_distorted(self) -> bool:
        # A fisheye bends straight lines even when all its coefficients are zero.
        return "FISHEYE" in self.model or any(self.distortion) or self.radial8 != 0

    def matrix(self) -> NDArray[np.float64]:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1.0]])

    def resized(self, size: Size) -> "Lens":
        if size == (self.width, self.height):
            return self
        x, y = size[0] / self.width, size[1] / self.height
        fx, fy, cx, cy = self.fx * x, self.fy * y, self.cx * x, self.cy * y
        return replace(self, width=size[0], height=size[1], fx=fx, fy=fy, cx=cx, cy=cy)


def same_shape(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Whether one size is the other rescaled, allowing for rounding to whole pixels."""
    small, large = sorted((first, second))
    x, y = small[0] / large[0], small[1] / large[1]
    return abs(x - y) <= 1 / large[0] + 1 / large[1] + 0.002 * x


@lru_cache(maxsize=4)
def sampling_grid(lens: Lens) -> torch.Tensor:
    """For each pixel of the lens's pinhole, where the photo shows it, in -1..1 (H x W x 2)."""
    width, height = int(lens.width), int(lens.height)
    rays = np.ones((height, width, 3))
    rays[..., 0] = (np.arange(width) + 0.5 - lens.cx) / lens.fx
    rays[..., 1] = (np.arange(height)[:, None] + 0.5 - lens.cy) / lens.fy
    rays = rays.reshape(-1, 3)

    # With unit focal length and no offset, COLMAP's projection is the distortion alone.
    camera = pycolmap.Camera.create_from_model_id(
        0, pycolmap.CameraModelId(lens.model), 1.0, width, height
    )
    pinhole = [1.0] * len(camera.focal_length_idxs()) + [0.0, 0.0]
    camera.params = [*pinhole, *lens.distortion]
    bent = camera.img_from_cam(rays)
    if lens.radial8:
        bent += rays[:, :2] * lens.radial8 * np.square(rays[:, :2]).sum(1, keepdims=True) ** 4
    pixels = bent * (lens.fx, lens.fy) + (lens.cx, lens.cy)
    grid = np.nan_to_num(pixels / (width / 2, height / 2) - 1, nan=2).clip(-2, 2)
    return torch.from_numpy(grid.astype(np.float32).reshape(height, width, 2))
