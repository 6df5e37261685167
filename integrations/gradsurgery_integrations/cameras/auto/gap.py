"""A division of the cameras into a lower and an upper layer, and how clear it is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from gradsurgery_integrations.cameras.geometry.arrays import Floats, Mask, nearest, spread

Value = TypeVar("Value")


class _ComputedOnce(Generic[Value]):
    """A property that keeps its value: `functools.cached_property`, which Python 3.7 lacks."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type) -> Value:
        if instance is None:  # looked up on the class, as `inspect` and `help` do
            raise AttributeError(self._compute.__name__)
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


@dataclass(frozen=True)
class Height:
    """A way to measure height: along `up`, and above the nearest floor sample if there are any."""

    up: Floats
    floor: Floats | None = None

    def of(self, positions: Floats) -> Floats:
        if self.floor is None:
            return positions @ self.up
        level = np.eye(3) - np.outer(self.up, self.up)
        return (positions - self.floor[nearest(positions @ level, self.floor @ level)]) @ self.up


@dataclass(frozen=True)
class Gap:
    """Cameras divided at one height."""

    height: Height
    heights: Floats
    cut: float

    @_ComputedOnce
    def above(self) -> Mask:
        return self.heights > self.cut

    @_ComputedOnce
    def layers(self) -> tuple[Floats, Floats]:
        return self.heights[~self.above], self.heights[self.above]

    @_ComputedOnce
    def rise(self) -> float:
        """From the lower layer's median height to the upper's."""
        return float(np.median(self.layers[1]) - np.median(self.layers[0]))

    @_ComputedOnce
    def thicknesses(self) -> tuple[float, float]:
        """The layers' spreads, as shares of the rise."""
        return spread(self.layers[0]) / self.rise, spread(self.layers[1]) / self.rise

    @_ComputedOnce
    def width(self) -> float:
        """The empty space between the layers, a tenth of each aside, as a share of the rise."""
        lower, upper = self.layers
        return float(np.quantile(upper, 0.1) - np.quantile(lower, 0.9)) / self.rise

    @_ComputedOnce
    def clarity(self) -> float:
        sizes = np.array([len(layer) for layer in self.layers])
        return self.width / float(doubted(np.array(self.thicknesses), sizes).min())

    @property
    def merit(self) -> float:
        """A floor is fitted to the cameras, so it flatters their thinness."""
        return self.clarity / (1 if self.height.floor is None else 3)

    def flipped(self) -> Gap:
        return Gap(Height(-self.height.up, self.height.floor), -self.heights, -self.cut)


def doubted(thickness: Floats, cameras: Floats) -> Floats:
    """A few cameras can lie in a thin layer by chance."""
    return thickness + 0.01 + 0.5 / cameras
