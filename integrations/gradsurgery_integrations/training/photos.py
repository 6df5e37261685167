"""Photos on the training device, and renders as pictures."""

from __future__ import annotations

import torch
from PIL import Image
from torch import Tensor

from gradsurgery_integrations.scenes import Photo, Scene


class DevicePhotos:
    """A cache of the first photos that fit. Views come in cycles, so evicting gains nothing."""

    def __init__(self, scene: Scene, device: torch.device, max_bytes: float) -> None:
        self._scene, self._device, self._room = scene, device, max_bytes
        self._kept: dict[int, Photo] = {}

    def __getitem__(self, index: int) -> Photo:
        if index in self._kept:
            return self._kept[index]
        loaded = self._scene.photo(index)
        photo = Photo(
            rgb=self._upload(loaded.rgb),
            alpha=None if loaded.alpha is None else self._upload(loaded.alpha),
            mask=None if loaded.mask is None else self._upload(loaded.mask),
        )
        size = sum(part.nbytes for part in (photo.rgb, photo.alpha, photo.mask) if part is not None)
        if size <= self._room:
            self._kept[index] = photo
            self._room -= size
        return photo

    def preload(self, indices: list[int]) -> None:
        """Fill the cache. A broken image then fails the run before it starts."""
        for index in indices:
            self[index]
            if index not in self._kept:
                return

    def _upload(self, tensor: Tensor) -> Tensor:
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)


def over(photo: Photo, background: Tensor | float) -> Tensor:
    """The photo with its transparent parts showing `background`."""
    if photo.alpha is None:
        return photo.rgb
    alpha = photo.alpha[..., None]
    return photo.rgb * alpha + background * (1 - alpha)


def to_image(rgb: Tensor) -> Image.Image:
    return Image.fromarray((rgb * 255).round().to("cpu", torch.uint8).numpy())
