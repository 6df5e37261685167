"""Camera calibration, and the warp that removes a lens's distortion."""

import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pycolmap
import torch
from numpy.typing import NDArray

Size = tuple[int, int]  # width, height

PANORAMA = "EQUIRECTANGULAR"
_PANORAMA_NAMES = re.compile(r"equirect|spher|panoram|latlong|omnidirectional", re.IGNORECASE)
_PATCH_SIZES = (14, 16)  # of the networks that estimate poses, such as VGGT and DUSt3R
_LARGEST_WORKING_SIZE = 1100
_LARGEST_STRETCH = 0.05
_NODE_SPACING = 1 / 200  # in focal lengths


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
    def is_fisheye(self) -> bool:
        return "FISHEYE" in self.model

    @property
    def is_distorted(self) -> bool:
        # A fisheye bends straight lines even when all its coefficients are zero.
        return self.is_fisheye or any(self.distortion) or self.radial8 != 0

    def matrix(self) -> NDArray[np.float64]:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1.0]])

    def resized(self, size: Size) -> "Lens":
        if size == (self.width, self.height):
            return self
        x, y = size[0] / self.width, size[1] / self.height
        fx, fy, cx, cy = self.fx * x, self.fy * y, self.cx * x, self.cy * y
        return replace(self, width=size[0], height=size[1], fx=fx, fy=fy, cx=cx, cy=cy)

    def reduced(self, factor: float) -> "Lens":
        width, height = (max(1, round(side / factor)) for side in (self.width, self.height))
        return self.resized((width, height))

    def for_photo(self, size: Size) -> "Lens":
        """The lens of a photo that was calibrated at another size."""
        lens = self.resized(size)
        is_stretched = self.fx != self.fy or self.width % 14 == self.height % 14 == 0  # as by VGGT
        if is_stretched or same_shape(size, (self.width, self.height)):
            return lens
        # Square pixels at a rounded size: the photo was cropped to it, as by DUSt3R.
        scale = min(size[0] / self.width, size[1] / self.height)
        cx = size[0] / 2 + (self.cx - self.width / 2) * scale
        cy = size[1] / 2 + (self.cy - self.height / 2) * scale
        return replace(lens, fx=self.fx * scale, fy=self.fy * scale, cx=cx, cy=cy)


def is_panorama(model: str) -> bool:
    return _PANORAMA_NAMES.search(model) is not None


def same_shape(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Whether one size is the other rescaled, allowing for rounding to whole pixels."""
    small, large = sorted((first, second))
    x, y = small[0] / large[0], small[1] / large[1]
    return abs(x - y) <= 1 / large[0] + 1 / large[1] + 0.002 * x


def is_working_size(calibrated: tuple[float, float], size: Size) -> bool:
    """Whether `calibrated` is `size` rescaled for a network and rounded to whole patches."""
    stretch = abs(calibrated[0] / calibrated[1] * size[1] / size[0] - 1)
    is_rescaled = calibrated[0] != size[0] and calibrated[1] != size[1]
    return (
        is_rescaled
        and max(calibrated) <= _LARGEST_WORKING_SIZE
        and any(
            stretch <= min(_LARGEST_STRETCH, patch / min(calibrated))
            for patch in _PATCH_SIZES
            if calibrated[0] % patch == calibrated[1] % patch == 0
        )
    )


@lru_cache(maxsize=4)
def sampling_grid(lens: Lens) -> torch.Tensor:
    """For each pixel of the lens's pinhole, where the photo shows it, in -1..1 (H x W x 2)."""
    width, height = int(lens.width), int(lens.height)
    # The warp is smooth, so it is interpolated between a few of its values. Captures with a lens
    # for each image would otherwise spend longer here than on decoding.
    step = max(1.0, min(lens.fx, lens.fy) * _NODE_SPACING)
    x, y = (
        np.linspace(0.5, size - 0.5, max(2, math.ceil(size / step))) for size in (width, height)
    )
    plane = np.stack(np.meshgrid((x - lens.cx) / lens.fx, (y - lens.cy) / lens.fy), axis=-1)
    bent = _distort(lens, plane.reshape(-1, 2)).reshape(plane.shape)
    pixels = bent * (lens.fx, lens.fy) + (lens.cx, lens.cy)
    nodes = torch.from_numpy(pixels / (width / 2, height / 2) - 1).float()
    grid = torch.nn.functional.interpolate(
        nodes.permute(2, 0, 1)[None], (height, width), mode="bilinear", align_corners=True
    )
    return grid[0].permute(1, 2, 0).nan_to_num_(2).clamp_(-2, 2)


def _distort(lens: Lens, plane: NDArray[np.float64]) -> NDArray[np.float64]:
    """Move points of the plane z = 1 as the lens does."""
    # With unit focal length and no offset, COLMAP's projection is the distortion alone.
    camera = pycolmap.Camera.create_from_model_id(0, pycolmap.CameraModelId(lens.model), 1.0, 1, 1)
    camera.params = [*[1.0] * len(camera.focal_length_idxs()), 0.0, 0.0, *lens.distortion]
    bent = camera.img_from_cam(np.column_stack([plane, np.ones(len(plane))]))
    return np.asarray(
        bent + plane * lens.radial8 * np.square(plane).sum(axis=1, keepdims=True) ** 4
    )
