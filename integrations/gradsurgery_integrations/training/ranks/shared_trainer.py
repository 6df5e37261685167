"""The training loop, with each step's views dealt out to the ranks."""

from __future__ import annotations

import io
import logging
from collections.abc import Iterator

import torch

from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.ranks.team import Parcel, Team
from gradsurgery_integrations.training.settings import Settings
from gradsurgery_integrations.training.trainer import Outcome, Trainer


class SharedTrainer(Trainer):
    """Rank 0 trains it like any other trainer, while the others `keep_up`."""

    def __init__(self, capture: Capture, settings: Settings, team: Team) -> None:
        super().__init__(capture, settings)
        self._team, self._drifted = team, False

    def copy_from_rank_0(self) -> None:
        saved = io.BytesIO()
        if self._team.rank == 0:
            torch.save(self.state_dict(), saved)
        received = io.BytesIO(self._team.announce(saved.getvalue()))
        if self._team.rank > 0:
            self.load_state_dict(torch.load(received, map_location="cpu", weights_only=True))

    def keep_up(self) -> None:
        """Take each step that rank 0 takes, until it says that there are no more."""
        with self.randomness.active():
            while self._team.announce():
                self._step()

    def _step(self) -> None:
        if self._team.rank == 0:
            self._team.announce(True)
        self._stay_alike()
        super()._step()

    def _stay_alike(self) -> None:
        """Unlike devices may round differently, and then prune different Gaussians."""
        rows = self.parameters()[0].detach()
        checksum = len(rows), int(rows.view(torch.int32).sum())
        if len(set(self._team.gather(checksum))) == 1:
            return
        if self._team.rank == 0 and not self._drifted:
            logging.getLogger(__name__).warning(
                "The ranks' models differ at step %d. Rank 0's is copied to the others whenever "
                "they do, which is slow if it is often.",
                self.steps,
            )
        self._drifted = True
        with self.randomness.active():  # a second swap, which puts the run's stream in its state
            self.copy_from_rank_0()

    def _is_own(self, place: int) -> bool:
        return place % self.schedule.views_per_step % self._team.size == self._team.rank

    def _read_ahead(self, views: list[int]) -> None:
        super()._read_ahead([view for place, view in enumerate(views) if self._is_own(place)])

    def _backward_each(self, views: list[int]) -> Iterator[Outcome]:
        # All rendering happens in the round's first turn, so that the ranks do it at once.
        own = {}
        for place, view in enumerate(views):
            if self._is_own(place):
                own[place] = self._packed(self._backward(view))
            else:
                self._skip_draws(self.capture.train[view])
        parcels = self._team.share(own)
        own.clear()  # the optimizer copies a gradient that anything else holds
        for place in range(len(views)):
            yield self._unpacked(parcels.pop(place))

    def _packed(self, outcome: Outcome) -> Parcel:
        """Take out all that a view has left."""
        parcel: Parcel = {("sums", name): sums for name, sums in self.backbone.take_sums().items()}
        for name, value in outcome._asdict().items():
            if value is not None:
                parcel["outcome", name] = value
        for index, parameter in enumerate(self.parameters()):
            if parameter.grad is not None:
                parcel["gradient", index], parameter.grad = parameter.grad, None
        return parcel

    def _unpacked(self, parcel: Parcel) -> Outcome:
        """The inverse of `_packed`."""
        for index, parameter in enumerate(self.parameters()):
            parameter.grad = parcel.get(("gradient", index))
        sums, outcome = (
            {str(name): value for (part, name), value in parcel.items() if part == wanted}
            for wanted in ("sums", "outcome")
        )
        self.backbone.add_sums(sums)
        return Outcome(**outcome)
