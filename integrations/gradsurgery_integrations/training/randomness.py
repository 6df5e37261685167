"""A private stream for code that draws from torch's global generators, as gsplat's split does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Randomness:
    """A state of torch's global generators that can be swapped in and out."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generators = {"cpu": torch.default_generator}
        if device.type == "cuda":
            torch.cuda.init()
            index = torch.cuda.current_device() if device.index is None else device.index
            self._generators["cuda"] = torch.cuda.default_generators[index]
        self.states: dict[str, Tensor] = {
            kind: torch.Generator(generator.device).manual_seed(seed).get_state()
            for kind, generator in self._generators.items()
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, the global generators continue this stream. Outside, they are untouched."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for kind, generator in self._generators.items():
            outgoing = generator.get_state()
            generator.set_state(self.states[kind])
            self.states[kind] = outgoing
