"""Rank 0's run, and what the other ranks do meanwhile."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.evaluation import Metrics
from gradsurgery_integrations.training.ranks.shared_trainer import SharedTrainer
from gradsurgery_integrations.training.ranks.team import Team
from gradsurgery_integrations.training.run import Run, identify, rehearse
from gradsurgery_integrations.training.settings import DataOptions, Settings, differences


@dataclass(frozen=True)
class Invitation:
    """The run as rank 0 has settled it, after structure from motion and any checkpoint."""

    scene: Path
    options: DataOptions
    sfm_folder: Path | None
    settings: Settings
    identity: dict[str, Any]


class LeadingRun(Run):
    """A run on rank 0. The other ranks join it as it warms up."""

    def __init__(self, capture: Capture, settings: Settings, team: Team, **options: Any) -> None:
        self._team = team
        super().__init__(capture, settings, **options)

    def _new_trainer(self, capture: Capture, settings: Settings) -> SharedTrainer:
        self._shared = SharedTrainer(capture, settings, self._team)
        return self._shared

    def warm_up(self) -> None:
        super().warm_up()  # first and alone: two ranks must not compile gsplat into one folder
        capture = self.trainer.capture
        options = replace(capture.options, device=capture.device.type)
        settings = replace(self.trainer.settings, start=None)  # its Gaussians come with the state
        identity = identify(capture, settings)
        self._team.announce(
            Invitation(capture.path, options, capture.sfm_folder, settings, identity)
        )
        _get_together(self._team, self._shared)

    def metrics(self) -> Metrics:
        return super().metrics() | {"ranks": self._team.size}


def follow(team: Team) -> None:
    """Render for rank 0's run, if it starts one, until it calls `dismiss`."""
    invitation: Invitation | None = team.announce()
    if invitation is None:
        return
    options = replace(invitation.options, device=team.own_device(invitation.options.device))
    capture = Capture(invitation.scene, options, invitation.sfm_folder)
    if changed := differences(invitation.identity, identify(capture, invitation.settings)):
        raise ValueError(f"{invitation.scene} is not the scene that rank 0 read: {changed}")
    capture.photos.preload(capture.train)
    rehearse(capture, invitation.settings)
    trainer = SharedTrainer(capture, invitation.settings, team)
    _get_together(team, trainer)
    trainer.keep_up()


def dismiss(team: Team) -> None:
    team.announce(None)


def _get_together(team: Team, trainer: SharedTrainer) -> None:
    team.gather("ready", patiently=True)
    team.connect(trainer.capture.device)
    trainer.copy_from_rank_0()
    team.gather("copied")
