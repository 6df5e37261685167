"""The result of grouping cameras."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradsurgery_integrations.cameras.geometry.arrays import Floats, Ints

MAX_REGIMES = 64


@dataclass(frozen=True, eq=False)
class Regimes:
    """The regime of each camera.

    Attributes:
        labels: one index into `names` per camera; 0 is the nearest regime.
        names: ("all",), ("near", "far"), ("near", "mid", "far"), or the user's own.
        reason: why the cameras were grouped so, as a sentence.
        bimodality: Sarle's coefficient of the quantity judged; NaN where there was none. It
            describes the capture and decides nothing.
        up: the direction along which height was measured, where it was.
    """

    labels: Ints
    names: tuple[str, ...]
    reason: str
    bimodality: float = float("nan")
    up: Floats | None = None

    @property
    def hybrid(self) -> bool:
        """Whether there is more than one regime."""
        return len(self.names) > 1

    @property
    def groups(self) -> dict[str, Ints]:
        """The camera indices of each regime."""
        return {name: np.flatnonzero(self.labels == i) for i, name in enumerate(self.names)}

    def subset(self, indices: Sequence[int] | Ints) -> Regimes:
        """The regimes of some cameras, such as the training views. Empty regimes drop out."""
        present, labels = np.unique(self.labels[np.asarray(indices)], return_inverse=True)
        return replace(self, labels=labels, names=tuple(self.names[i] for i in present))


def ranked(ranks: Ints, reason: str, measure: Floats | None, up: Floats | None = None) -> Regimes:
    """Regimes named by the order of `ranks`, whose lowest value is the nearest."""
    present, labels = np.unique(ranks, return_inverse=True)
    coefficient = float("nan") if measure is None else bimodality(measure)
    return Regimes(labels, _names(len(present)), reason, coefficient, up)


def _names(count: int) -> tuple[str, ...]:
    if count == 1:
        return ("all",)
    middle = ["mid"] if count == 3 else [f"mid{i}" for i in range(1, count - 1)]
    return ("near", *middle, "far")


def bimodality(values: Floats) -> float:
    """Sarle's (skewness² + 1) / kurtosis: 1/3 if normal, 5/9 if uniform, 1 for two spikes."""
    centred = values - values.mean()
    if np.abs(centred).max() <= 1e-9 * np.abs(values).max():
        return 0.0
    scaled = centred / np.abs(centred).max()
    squares = scaled * scaled / scaled.var()
    skewness = np.mean(squares * scaled) / scaled.std()
    return float((skewness**2 + 1) / np.mean(squares * squares))
