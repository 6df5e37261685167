"""The ways of choosing a step's views. Each plans for all ranks, so ranks need not talk."""

from __future__ import annotations

from typing import Any, Dict, List, Mapping, Sequence, Union

import numpy as np

from gradsurgery_integrations.cameras.geometry.arrays import Ints, as_floats
from gradsurgery_integrations.cameras.regimes import Regimes

Step = Dict[str, List[int]]  # group name -> one view per rank
Ratio = Union[Mapping[str, float], Sequence[float]]

ACTIVE_POOL_STEPS = 8


class Deck:
    """A set of views, each dealt once in random order before any is dealt again."""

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


class BalancedPairing:
    """Steps shared among the regimes; what does not divide is owed to later steps."""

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
        for deck, saved in zip(self._decks.values(), state["decks"]):
            deck.load_state_dict(saved)
        self.shares = dict(zip(self._decks, state["shares"]))
        self._owed = dict(zip(self._decks, state["owed"]))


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
    """Random steps, regrouped a few at a time so that each spans low to high loss.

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
    return dict(zip(names, (weights / weights.sum()).tolist()))
