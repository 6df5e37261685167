"""The command line under torchrun, where rank 0 runs the command and the others render for it."""

from __future__ import annotations

import logging
import os
import signal
from collections.abc import Callable


def rank_and_size() -> tuple[int, int]:
    """Other launchers set RANK too, for processes that have nothing to do with each other."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def run_as_rank(command: Callable[[], None]) -> None:
    """A rank that fails just exits: the others notice that, wherever they wait for it."""
    from gradsurgery_integrations.training.ranks.roles import dismiss, follow
    from gradsurgery_integrations.training.ranks.team import RankLostError, joined_team

    team = joined_team()
    if team.rank == 0:
        try:
            command()
        except SystemExit:  # after --help, or a bad flag
            dismiss(team)
            team.disband()
            raise
        dismiss(team)
    else:
        logging.disable(logging.WARNING)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # rank 0 needs the step in hand to be finished
        try:
            follow(team)
        except RankLostError:
            raise SystemExit(1) from None  # rank 0 says why
    team.disband()
