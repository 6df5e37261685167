"""The densification of 3DGS under a cap on Gaussians, made of gsplat's public operations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from gsplat.strategy import ops
from torch import Tensor

from gradsurgery_integrations.splatting import split_long_axis
from gradsurgery_integrations.training.backbones.parts import drawn, screen_gradients, strongest
from gradsurgery_integrations.training.recipes.schedule import Schedule

Sums = dict[str, Any]  # gsplat's operations keep each tensor in it aligned with the Gaussians


@dataclass
class CappedStrategy:
    """Growth and pruning. When too many Gaussians qualify, the largest gradients grow."""

    schedule: Schedule
    max_gaussians: int
    long_axis: bool = False
    min_gradient: float = 2e-4
    max_cloned_size: float = 0.01  # larger ones are split
    min_opacity: float = 0.005
    max_size: float = 0.1

    def view_statistics(self, info: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """What one view adds to each Gaussian's sum of gradient norms, and to its divisor."""
        return screen_gradients(info), drawn(info)

    def add_view(self, sums: Sums, info: dict[str, Any]) -> None:
        norms, weights = self.view_statistics(info)
        if sums.get("grad2d") is None:
            sums["grad2d"], sums["count"] = torch.zeros_like(norms), torch.zeros_like(norms)
        sums["grad2d"] += norms
        sums["count"] += weights

    @torch.no_grad()
    def refine(self, params: Any, optimizers: Any, sums: Sums, step: int) -> None:
        """Grow, prune and reset opacities, each if it is due at `step`."""
        schedule = self.schedule
        if step > schedule.refine_start and step % schedule.refine_every == 0:
            gradients = sums.pop("grad2d") / sums.pop("count").clamp_min(1)
            self._grow(params, optimizers, sums, gradients)
            pruned = params["opacities"].sigmoid() < self.min_opacity
            if step > schedule.reset_every:
                pruned |= _sizes(params) > self.max_size
            ops.remove(params, optimizers, sums, pruned)
            torch.cuda.empty_cache()  # no tensor will have the old size again
        if step > 0 and step % schedule.reset_every == 0:
            ops.reset_opa(params, optimizers, {}, value=2 * self.min_opacity)

    def _grow(self, params: Any, optimizers: Any, sums: Sums, gradients: Tensor) -> None:
        room = self.max_gaussians - len(gradients)  # cloning and splitting both add one Gaussian
        grows = strongest(gradients, room) & (gradients > self.min_gradient)
        if self.long_axis:
            split_long_axis(params, optimizers, sums, grows)
            return
        cloned = grows & (_sizes(params) <= self.max_cloned_size)
        ops.duplicate(params, optimizers, sums, cloned)
        split = torch.cat([grows & ~cloned, cloned.new_zeros(int(cloned.sum()))])
        if split.any():
            ops.split(params, optimizers, sums, split)


def _sizes(params: Any) -> Tensor:
    sizes: Tensor = params["scales"].exp().amax(dim=1)
    return sizes
