"""The ways of choosing a step's views. Each plans for all ranks, so ranks need not talk."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .arrays import as_floats
from .deck import Deck
from .regimes import Regimes

Step = dict[str, list[int]]  # group name -> one view per rank
Ratio = Mapping[str, float] | Sequence[float]

ACTIVE_POOL_STEPS = 8


class BalancedPairing:
    """Shares a step's views among the regimes; what does not divide is owed to later steps."""

    def __init__(self, regimes: Regimes, views: int, ranks: int, seed: int) -> None:
        self._views, self._ranks = views, ranks
        self._decks = {
            name: Deck(members, [seed, i])
            for i, (name, members) in enumerate(regimes.groups.items())
        }
        self.shares = shares_of(None, regimes.names)
        self._owed = dict.fromkeys(regimes.names, 0.0)

    def plan(self) -> list[Step]:
        step: Step = {}
        for name, count in self._apportion().items():
            hand = self._decks[name].deal(count * self._ranks)
            for i in range(count):
                step[f"{name}#{i + 1}" if i else name] = hand[i::count]
        return [step]

    def _apportion(self) -> dict[str, int]:
        counts = {name: 0 for name, share in self.shares.items() if share > 0}
        for name in counts:
            self._owed[name] += self.shares[name] * self._views
        for _ in range(self._views):
            name = max(counts, key=self._owed.__getitem__)
            self._owed[name] -= 1
            counts[name] += 1
        return counts

    def state_dict(self) -> dict[str, Any]:
        return {
            "decks": [deck.state_dict() for deck in self._decks.values()],
            "shares": list(self.shares.values()),
            "owed": list(self._owed.values()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for deck, saved in zip(self._decks.values(), state["decks"], strict=True):
            deck.load_state_dict(saved)
        self.shares = dict(zip(self._decks, state["shares"], strict=True))
        self._owed = dict(zip(self._decks, state["owed"], strict=True))


class RandomPairing:
    """Views from one shuffle of all cameras."""

    def __init__(self, cameras: int, views: int, ranks: int, seed: int) -> None:
        self._views, self._ranks = views, ranks
        self._deck = Deck(np.arange(cameras), [seed, 0])

    def plan(self) -> list[Step]:
        hand = self._deck.deal(self._views * self._ranks)
        return [{f"view{i}": hand[i :: self._views] for i in range(self._views)}]

    def state_dict(self) -> dict[str, Any]:
        return {"deck": self._deck.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._deck.load_state_dict(state["deck"])


class ActivePairing(RandomPairing):
    """Regroups the next few random steps so that each spans low to high loss.

    A rank regroups only the views dealt to it, so its private losses cannot make ranks overlap.
    """

    def __init__(self, cameras: int, views: int, ranks: int, seed: int) -> None:
        super().__init__(cameras, views, ranks, seed)
        self.losses = np.full(cameras, np.inf)  # a view not yet seen counts as the hardest

    def plan(self) -> list[Step]:
        per_step = self._views * self._ranks
        steps = max(1, min(ACTIVE_POOL_STEPS, len(self._deck) // per_step))
        pools = np.reshape(self._deck.deal(steps * per_step), (self._ranks, -1))
        by_loss = np.argsort(self.losses[pools], axis=1, kind="stable")
        # Places in the pool are random, so sorting them shuffles each band of loss.
        bands = np.sort(by_loss.reshape(self._ranks, self._views, steps), axis=2)
        views = pools[np.arange(self._ranks)[:, None, None], bands]
        return [
            {f"view{i}": views[:, i, step].tolist() for i in range(self._views)}
            for step in range(steps)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "losses": self.losses.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.losses = np.array(state["losses"])


def shares_of(ratio: Ratio | None, names: Sequence[str]) -> dict[str, float]:
    """Each regime's share of the views, from weights by name or nearest first."""
    if isinstance(ratio, Mapping):
        if set(ratio) != set(names):
            raise ValueError(f"ratio names {list(ratio)}, but the regimes are {list(names)}")
        ratio = [ratio[name] for name in names]
    weights = np.ones(len(names)) if ratio is None else as_floats(ratio, "ratio")
    if weights.shape != (len(names),):
        raise ValueError(f"ratio needs one weight for each of {list(names)}, found {ratio}")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise ValueError(f"ratio must be finite, not negative and not all zero, found {ratio}")
    return dict(zip(names, (weights / weights.sum()).tolist(), strict=True))
