"""The view sampler."""

from __future__ import annotations

import math
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, TypeVar

import torch
from typing_extensions import Literal, get_args  # torch depends on it

from gradsurgery_integrations.cameras.pairings import (
    ActivePairing,
    BalancedPairing,
    RandomPairing,
    Ratio,
    Step,
    shares_of,
)
from gradsurgery_integrations.cameras.split import split_cameras

#: The type of a name in `PAIRINGS`.
Pairing = Literal["balanced", "random", "active"]
#: The ways in which the sampler can choose a step's views.
PAIRINGS: tuple[str, ...] = get_args(Pairing)
STATE_VERSION = 1
MAX_VIEWS_PER_STEP = 65536

Batch = TypeVar("Batch")


class AltitudeBalancedSampler:
    """An endless, seeded source of training views, drawn evenly from a capture's regimes.

    `next(sampler)` gives `{group name: view index}`, ready for `ReconciledOptimizer.grouped`.
    Iterating gives the same steps as lists of indices, which makes it a `batch_sampler`.
    Every view of a regime is drawn once before any repeats, and the global generators are left
    alone. Balanced groups are named after their regime, and a second view of one is `near#2`.
    Other pairings name them `view0`, `view1` and so on.

    Active pairing is our own definition of CrossGrad-GS's loss-disparity pairing. It sorts the
    views of the next eight random steps by their last loss, and gives each step one view from each
    band, lowest first. So it changes which views meet, not how often each is seen. A view with no
    loss yet counts as the hardest.

    Ranks never communicate. With the same seed and ratio they get the same group names, and
    different views as far as a regime has enough. Any rank's state resumes every rank, except under
    active pairing. Pass `world_size=1` if a framework shards the batches for you.

    Args:
        poses: anything that `split_cameras` takes. Optional when `labels` is given.
        labels: a `Regimes`, or one whole number or string per camera.
        seed: the same on every rank.
        pairing: "balanced" draws from each regime, "random" from all cameras, and "active" pairs
            views of low and high loss (see `record_loss`). One regime makes "balanced" random.
        views_per_step: on each rank. By default one per regime when balanced, and else two.
        ratio: the regimes' weights, by name or nearest first. Equal by default. A ratio that does
            not divide a step is kept over consecutive steps.
        rank, world_size: by default those of `torch.distributed`, if it is initialised.
        **split_options: passed to `split_cameras`, such as `method`, `depths` or `points`.

    Example:
        >>> list(next(AltitudeBalancedSampler(labels=[0, 0, 0, 1])))
        ['near', 'far']
        >>> sampler = AltitudeBalancedSampler(labels=[0, 1, 1], views_per_step=3, ratio=[1, 2])
        >>> list(next(sampler))
        ['near', 'far', 'far#2']
    """

    def __init__(
        self,
        poses: Any = None,
        *,
        labels: Any = None,
        seed: int = 0,
        pairing: str = "balanced",
        views_per_step: int | None = None,
        ratio: Ratio | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **split_options: Any,
    ) -> None:
        if pairing not in PAIRINGS:
            raise ValueError(f"unknown pairing {pairing!r}; choose from {', '.join(PAIRINGS)}")
        self.pairing = pairing
        self.rank, self.world_size = _place_in_world(rank, world_size)
        self.regimes = split_cameras(poses, labels=labels, **split_options)
        balanced = pairing == "balanced" and self.regimes.hybrid
        if views_per_step is None:
            views_per_step = len(self.regimes.names) if balanced else 2
        self.views_per_step = _whole("views_per_step", views_per_step, 1, MAX_VIEWS_PER_STEP)

        sizes = self.views_per_step, self.world_size, _whole("seed", seed, 0)
        self._planner: BalancedPairing | RandomPairing
        if balanced:
            self._planner = BalancedPairing(self.regimes, *sizes)
        else:
            planner = ActivePairing if pairing == "active" else RandomPairing
            self._planner = planner(len(self.regimes.labels), *sizes)
        self._planned: deque[Step] = deque()
        self._prefetched: deque[Step] = deque()
        self._tracking: object | None = None  # identifies the live call of `track`
        self._position_known = True
        if ratio is not None:
            self.ratio = ratio

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}: {len(views)}" for name, views in self.regimes.groups.items())
        return (
            f"<{type(self).__name__} of {len(self.regimes.labels)} cameras ({sizes}), "
            f"{self.pairing} pairing, {self.views_per_step} per step. "
            f"Why these regimes: {self.regimes.reason}>"
        )

    @property
    def ratio(self) -> Ratio:
        """Each regime's share of the views. Assign weights to change it for later steps."""
        if isinstance(self._planner, BalancedPairing):
            return dict(self._planner.shares)
        return shares_of([len(views) for views in self.regimes.groups.values()], self.regimes.names)

    @ratio.setter
    def ratio(self, ratio: Ratio) -> None:
        if self.pairing != "balanced":
            raise ValueError(f"a ratio needs balanced pairing, but the pairing is {self.pairing!r}")
        if isinstance(self._planner, BalancedPairing):  # one regime has nothing to weigh
            self._planner.shares = shares_of(ratio, self.regimes.names)

    def record_loss(self, index: int, loss: float | torch.Tensor) -> None:
        """Note a view's latest loss. Only active pairing reads it, or waits for its device."""
        if isinstance(self._planner, ActivePairing):
            index = _whole("index", int(index), 0, len(self.regimes.labels) - 1)
            value = float(loss.detach() if isinstance(loss, torch.Tensor) else loss)
            if math.isfinite(value):
                self._planner.losses[index] = value

    def __next__(self) -> dict[str, int]:
        return self._own_views(self._advance())

    def upcoming(self, views: int) -> list[int]:
        """This rank's next `views` views, for reading ahead. The sequence stays as it is.

        Active pairing may yet reorder those that it has not planned.
        """
        steps, position = list(self._planned), self._planner.state_dict()
        while len(steps) * self.views_per_step < views:
            steps += self._planner.plan()
        self._planner.load_state_dict(position)
        return [view for step in steps for view in self._own_views(step).values()][:views]

    def __iter__(self) -> Iterator[list[int]]:
        while True:
            step = self._advance()
            if self._tracking is not None:
                self._prefetched.append(step)
            else:
                self._position_known = False
            yield list(self._own_views(step).values())

    def track(self, loader: Iterable[Batch]) -> Iterator[tuple[dict[str, int], Batch]]:
        """Iterate a `DataLoader(batch_sampler=self)`, as `({group name: view index}, batch)`.

        Workers fetch ahead of training. This notes which steps have really arrived, so that
        `state_dict`, or a later call, carries on from the first one that has not. After iterating
        without it, `state_dict` raises. A new ratio or loss does not reach prefetched steps.

        >>> sampler = AltitudeBalancedSampler(labels=[0, 1])
        >>> loader = torch.utils.data.DataLoader(["street", "drone"], batch_sampler=sampler)
        >>> next(sampler.track(loader))
        ({'near': 0, 'far': 1}, ['street', 'drone'])
        """
        if getattr(loader, "batch_sampler", None) is not self:
            raise ValueError("track needs a DataLoader built with batch_sampler=this sampler")
        if not getattr(loader, "in_order", True):
            raise ValueError("track needs batches in order; leave the DataLoader's in_order=True")
        self._stop_tracking()
        self._tracking = ticket = object()
        self._position_known = True
        try:
            for batch in loader:
                yield self._own_views(self._prefetched.popleft()), batch
                if self._tracking is not ticket:
                    raise ValueError("the sampler was reloaded or tracked anew; start a new loop")
        finally:
            if self._tracking is ticket:
                self._stop_tracking()

    def state_dict(self) -> dict[str, Any]:
        """Plain data that continues the sequence exactly. Loads with `weights_only=True`."""
        if not self._position_known:
            raise ValueError(
                "cannot tell how many of the batches drawn were trained on, as a DataLoader "
                "fetches ahead; loop over sampler.track(loader), or call next(sampler)"
            )
        return {
            "version": STATE_VERSION,
            "setup": self._setup(),
            "planner": self._planner.state_dict(),
            "planned": [dict(step) for step in (*self._prefetched, *self._planned)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state`, with its seed and ratio. Call it before iterating a loader.

        A state with other cameras, regimes, pairing, views per step or world size is refused.
        """
        if state.get("version") != STATE_VERSION or "setup" not in state:
            raise ValueError(
                f"expected a sampler state of version {STATE_VERSION}, found version "
                f"{state.get('version')}; a newer one needs a newer gradsurgery"
            )
        for key, ours in self._setup().items():
            if state["setup"].get(key) != ours:
                raise ValueError(
                    f"the state was saved with {key} {state['setup'].get(key)!r}, "
                    f"but this sampler has {ours!r}"
                )
        self._planner.load_state_dict(state["planner"])
        self._stop_tracking()
        self._planned = deque(state["planned"])
        self._position_known = True

    def _setup(self) -> dict[str, Any]:
        labels = self.regimes.labels
        setup = {
            "camera count": len(labels),
            "pairing": self.pairing,
            "views_per_step": self.views_per_step,
            "world_size": self.world_size,
        }
        if self.pairing == "balanced":
            setup["regime checksum"] = zlib.crc32(labels.astype("u1").tobytes())
        if self.pairing == "active":  # each rank has its own losses
            setup["rank"] = self.rank
        return setup

    def _stop_tracking(self) -> None:
        self._planned.extendleft(reversed(self._prefetched))
        self._prefetched.clear()
        self._tracking = None

    def _advance(self) -> Step:
        if not self._planned:
            self._planned.extend(self._planner.plan())
        return self._planned.popleft()

    def _own_views(self, step: Step) -> dict[str, int]:
        return {name: views[self.rank] for name, views in step.items()}


def _place_in_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if world_size is None:
        world_size = torch.distributed.get_world_size() if distributed else 1
    world_size = _whole("world_size", world_size, 1)
    if rank is None:
        if world_size > 1 and not distributed:
            raise ValueError("world_size needs a rank, as torch.distributed is not initialised")
        rank = torch.distributed.get_rank() if world_size > 1 else 0
    return _whole("rank", rank, 0, world_size - 1), world_size


def _whole(name: str, value: Any, lowest: int, highest: float = math.inf) -> int:
    if not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        bounds = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be a whole number {bounds}, found {value!r}")
    return int(value)
