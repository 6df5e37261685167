"""Photos, decoded, resized and undistorted when they are asked for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from gradsurgery_integrations.scenes.raw.image_files import Picture, has_alpha, open_image
from gradsurgery_integrations.scenes.raw.lens import Lens, Size, sampling_grid
from gradsurgery_integrations.scenes.raw.masks import is_inverted

_LARGE_SIDE = 1500


@dataclass(frozen=True, eq=False)
class Photo:
    """One view's pixels."""

    rgb: torch.Tensor
    """H x W x 3 float32 in 0..1, not multiplied by `alpha`."""
    alpha: torch.Tensor | None = None
    """H x W opacity; None where the photo is opaque."""
    mask: torch.Tensor | None = None
    """H x W, True for the pixels to use; None for all of them."""


@dataclass(frozen=True)
class PhotoSource:
    """The files and the lens that a photo is made from."""

    image: Picture
    mask: Picture | None
    lens: Lens  # at the size of the result

    @property
    def most_bytes(self) -> int:
        """The size once decoded, unless the alpha channel or the mask turns out to hide nothing."""
        has_mask = self.mask is not None or self.lens.is_distorted
        return int(self.lens.width * self.lens.height) * (3 + self.image.has_alpha + has_mask)


PhotoBytes = tuple[torch.Tensor, torch.Tensor | None]  # H x W x (3 or 4) bytes, and the mask


def decode(source: PhotoSource) -> PhotoBytes:
    size = int(source.lens.width), int(source.lens.height)
    pixels = torch.from_numpy(_read_pixels(source.image, size))
    mask = torch.from_numpy(_read_mask(source.mask, size)) if source.mask else None
    if source.lens.is_distorted:
        pixels, mask = _undistort(pixels, mask, source.lens)
    return pixels, None if mask is None or mask.all() else mask


def _read_pixels(picture: Picture, size: Size) -> NDArray[np.uint8]:
    with open_image(picture.path) as image:
        box = None
        if picture.rotate:
            ImageOps.exif_transpose(image, in_place=True)
        elif drafted := image.draft(None, _draft_size(size)):
            box = drafted[1]  # a JPEG decodes several times faster at a reduced size
        return np.array(_to_bytes(image).resize(size, Image.Resampling.BICUBIC, box))


def _draft_size(size: Size) -> Size:
    """The least to decode. Large photos may outgrow the cache, so there speed counts for more."""
    margin = 2 if max(size) < _LARGE_SIDE else 1.2
    return round(margin * size[0]), round(margin * size[1])


def _to_bytes(image: Image.Image) -> Image.Image:
    """8-bit RGB, or RGBA if any pixel is transparent."""
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed white; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to 255
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if has_alpha(image):
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema()[0] != 255:
            return image
    return image if image.mode == "RGB" else image.convert("RGB")


def _read_mask(picture: Picture, size: Size) -> NDArray[np.bool_]:
    with open_image(picture.path) as image:
        if picture.rotate:
            ImageOps.exif_transpose(image, in_place=True)
        values = _mask_values(image, is_inverted(picture.path))
    # Half of the maximum suits masks of 0 and 1 as well as JPEG masks with noise around black.
    is_white = values > values.max() // 2
    keep = Image.fromarray((is_white != is_inverted(picture.path)).astype(np.uint8) * np.uint8(255))
    return np.asarray(np.array(keep.resize(size, Image.Resampling.BOX)) == 255)


def _mask_values(image: Image.Image, by_color: bool) -> NDArray[np.integer[Any]]:
    """The alpha channel where that hides anything, else the brightness."""
    if image.mode in ("1", "L") or image.mode.startswith("I"):
        return np.asarray(image).astype(np.int32 if image.mode.startswith("I") else np.uint8)
    color = _to_bytes(image)
    if by_color:  # instant-ngp leaves out whatever has any colour
        return np.asarray(np.asarray(color)[..., :3].any(axis=2)).astype(np.uint8)
    if color.mode == "RGBA" and (alpha := np.asarray(color.getchannel("A"))).min() < 128:
        return alpha
    return np.asarray(color.convert("L"))


def _undistort(pixels: torch.Tensor, mask: torch.Tensor | None, lens: Lens) -> PhotoBytes:
    grid = sampling_grid(lens)

    def warp(planes: torch.Tensor) -> torch.Tensor:
        warped = torch.nn.functional.grid_sample(
            planes.permute(2, 0, 1)[None], grid[None], padding_mode="border", align_corners=False
        )
        return warped[0].permute(1, 2, 0)

    values = pixels.float()
    if values.shape[2] == 4:  # weigh by opacity, or transparent pixels' colour bleeds in
        values[..., :3] *= values[..., 3:]
        values = warp(values)
        values[..., :3] /= values[..., 3:].clamp(min=1e-6)
    else:
        values = warp(values)
    seen = (grid[..., 0].abs() <= 1) & (grid[..., 1].abs() <= 1)
    if mask is not None:
        seen &= warp(mask[..., None].float())[..., 0] > 0.999
    return values.round_().to(torch.uint8).contiguous(), seen
