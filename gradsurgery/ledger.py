"""Each group's gradients, kept apart by name."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Hashable

from torch import Tensor

from gradsurgery.layout import add_into


@dataclasses.dataclass
class Ledger:
    """It outlives a round only if that round is deferred or refused."""

    parameters: list[Tensor]
    gradients: dict[Hashable, list[Tensor | None]] = dataclasses.field(default_factory=dict)
    losses: dict[Hashable, Tensor | float] = dataclasses.field(default_factory=dict)

    def add(self, name: Hashable, gradients: list[Tensor | None]) -> None:
        held = self.gradients.get(name)
        self.gradients[name] = gradients if held is None else list(map(add_into, held, gradients))

    def follow(self, parameters: list[Tensor]) -> None:
        """Keep what belongs to these parameters. As with `.grad`, a replaced one starts empty."""
        before = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        places = [before.get(id(parameter)) for parameter in parameters]
        for name, held in self.gradients.items():
            self.gradients[name] = [None if place is None else held[place] for place in places]
        self.parameters = parameters

    def check_fit(self, parameters: list[Tensor]) -> None:
        """The fused kernels trust the sizes, and `parameter.data = ...` can change them."""
        fits = len(parameters) == len(self.parameters)
        fits = fits and all(map(operator.is_, parameters, self.parameters))
        for held in self.gradients.values():
            for parameter, gradient in zip(parameters, held, strict=False):
                if gradient is not None and gradient.numel() != parameter.numel():
                    fits = False
        if not fits:
            raise RuntimeError(
                "The optimizer's parameters changed in the middle of a round. Densify, prune or "
                "add parameters after the loop over grouped()."
            )
