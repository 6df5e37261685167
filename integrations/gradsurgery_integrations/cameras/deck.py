"""Shuffled passes over a set of views."""

from typing import Any

import numpy as np

from .arrays import Ints


class Deck:
    """Deals every view once, in random order, before it deals any again."""

    def __init__(self, views: Ints, seed: list[int]) -> None:
        self._views = views
        self._seed = seed
        self._passes = 0
        self._left: list[int] = []  # dealt from the end

    def __len__(self) -> int:
        """The number of views that can be dealt before the next pass ends."""
        return len(self._left) or len(self._views)

    def deal(self, count: int) -> list[int]:
        """The next `count` views, all different if the deck has that many."""
        hand: list[int] = []
        while len(hand) < count:
            if not self._left:
                self._shuffle(held=hand, wanted=count - len(hand))
            hand.append(self._left.pop())
        return hand

    def _shuffle(self, held: list[int], wanted: int) -> None:
        generator = np.random.default_rng([*self._seed, self._passes])
        order = generator.permutation(self._views)
        if held:
            first = np.flatnonzero(~np.isin(order, held))[:wanted]
            order = np.concatenate([order[first], np.delete(order, first)])
        self._left = order[::-1].tolist()
        self._passes += 1

    def state_dict(self) -> dict[str, Any]:
        return {"seed": list(self._seed), "passes": self._passes, "left": list(self._left)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed = list(state["seed"])
        self._passes = state["passes"]
        self._left = list(state["left"])
