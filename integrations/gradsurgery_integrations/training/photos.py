"""Photos over a background, and renders as pictures."""

from __future__ import annotations

import torch
from PIL import Image
from torch import Tensor

from gradsurgery_integrations.scenes import Photo


def over(photo: Photo, background: Tensor | float) -> Tensor:
    """The photo with its transparent parts showing `background`."""
    if photo.alpha is None:
        return photo.rgb
    alpha = photo.alpha[..., None]
    return photo.rgb * alpha + background * (1 - alpha)


def to_image(rgb: Tensor) -> Image.Image:
    return Image.fromarray((rgb * 255).round().to("cpu", torch.uint8).numpy())
