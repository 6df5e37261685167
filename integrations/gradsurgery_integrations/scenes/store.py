"""The cache of decoded photos, and reading ahead of it."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from gradsurgery_integrations.scenes.photos import Photo, PhotoBytes, PhotoSource, decode

_MOST_AHEAD = 8
_LEAST_AHEAD = 2  # one step's photos, which are in memory whatever the bound
_CPU = torch.device("cpu")


class PhotoStore:
    """Photos on `device`, of which up to `cache_bytes` are kept, at a byte per channel.

    Nothing is evicted. Training sees every view before it repeats one, which would push each
    photo out of a least-recently-used cache just before it is needed again. If the photos do not
    all fit, a part of `cache_bytes` is set aside for those that are read ahead.
    """

    def __init__(
        self, sources: Sequence[PhotoSource], cache_bytes: float, device: torch.device = _CPU
    ) -> None:
        self.sources, self._device = sources, device
        self._cache: dict[int, PhotoBytes] = {}
        self._ahead: dict[int, Future[PhotoBytes]] = {}
        self._readers = ThreadPoolExecutor(min(_MOST_AHEAD, os.cpu_count() or 1), "photos")
        sizes = [source.most_bytes for source in sources]
        self._free_bytes, self._slots = cache_bytes, _MOST_AHEAD
        if sum(sizes) > cache_bytes:
            self._slots = max(_LEAST_AHEAD, min(_MOST_AHEAD, int(cache_bytes // max(sizes))))
            self._free_bytes -= self._slots * max(sizes)

    def __getitem__(self, index: int) -> Photo:
        """The photo, in tensors that the caller may change."""
        pixels, mask = self._cache.get(index) or self._load(index)
        return Photo(
            rgb=pixels[..., :3].float().div_(255),
            alpha=pixels[..., 3].float().div_(255) if pixels.shape[2] == 4 else None,
            mask=None if mask is None else mask.clone(),
        )

    def read_ahead(self, indices: Iterable[int]) -> None:
        """Decode, in the background, the first few of the photos that will be asked for next."""
        wanted: dict[int, None] = {}
        for index in indices:
            if index not in self._cache:
                wanted[index] = None
            if len(wanted) == self._slots:
                break
        for index in self._ahead.keys() - wanted.keys():
            self._ahead.pop(index).cancel()
        for index in wanted:
            if index not in self._ahead:
                self._ahead[index] = self._readers.submit(decode, self.sources[index])

    def preload(self, indices: Sequence[int]) -> None:
        """Fill the cache. A broken image then fails the run before it starts."""
        for position, index in enumerate(indices):
            if index not in self._cache:
                self.read_ahead(indices[position : position + self._slots])
                self._load(index)
            if index not in self._cache:
                return

    def _load(self, index: int) -> PhotoBytes:
        pending = self._ahead.pop(index, None)
        pixels, mask = pending.result() if pending else decode(self.sources[index])
        stored = self._upload(pixels), None if mask is None else self._upload(mask)
        size = pixels.numel() + (0 if mask is None else mask.numel())
        if size <= self._free_bytes:
            self._free_bytes -= size
            self._cache[index] = stored
        return stored

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)
