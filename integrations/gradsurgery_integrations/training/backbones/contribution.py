"""Pruning by contribution: the Gaussians that the photos depend on least make room for others."""

from __future__ import annotations

import math
from typing import Any

import torch
from gsplat.strategy import ops

from gradsurgery_integrations.training.backbones.parts import strongest
from gradsurgery_integrations.training.recipes.schedule import Schedule

_SHARE = 0.05  # of the Gaussians, each time
_MOST_TIMES = 8
_READ_EVERY = 10  # steps; Adam's moment moves slowly


class ContributionPruning:
    """A Gaussian counts by the squares of its colour's gradients, which Adam already has.

    They are added up over at least one render of every view, so that what few photos show is kept.
    """

    def __init__(self, schedule: Schedule, views: int) -> None:
        steps = max(views / schedule.views_per_step, schedule.refine_stop / _MOST_TIMES)
        self._every = schedule.refine_every * math.ceil(steps / schedule.refine_every)

    @torch.no_grad()
    def after_step(self, params: Any, optimizers: Any, sums: dict[str, Any], step: int) -> None:
        """Call it before refining, which then fills the room."""
        is_due = step > 0 and step % self._every == 0
        moments = optimizers["sh0"].state.get(params["sh0"])
        if not moments or not (is_due or step % _READ_EVERY == 0):
            return
        sums["contribution"] = sums.get("contribution", 0) + moments["exp_avg_sq"].sum(dim=(1, 2))
        if is_due:
            scores = sums.pop("contribution")
            ops.remove(params, optimizers, sums, strongest(-scores, int(_SHARE * len(scores))))
