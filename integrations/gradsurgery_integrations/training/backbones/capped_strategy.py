"""gsplat's DefaultStrategy under a cap on Gaussians."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from gsplat import DefaultStrategy
from torch import Tensor

from gradsurgery_integrations.splatting import split_long_axis
from gradsurgery_integrations.training.backbones.parts import drawn, screen_gradients, strongest


@dataclass
class CappedStrategy(DefaultStrategy):  # type: ignore[misc]
    """When more Gaussians qualify than there is room for, the largest gradients grow."""

    max_gaussians: int = 1_000_000
    long_axis: bool = False

    def view_statistics(self, info: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """What one view adds to each Gaussian's sum of gradient norms, and to its divisor."""
        return screen_gradients(info), drawn(info)

    def _update_state(
        self, params: Any, state: dict[str, Any], info: dict[str, Any], packed: bool = False
    ) -> None:
        # gsplat's own gathers the visible rows, which makes the host wait for the GPU.
        norms, weights = self.view_statistics(info)
        if state["grad2d"] is None:
            state["grad2d"], state["count"] = torch.zeros_like(norms), torch.zeros_like(norms)
        state["grad2d"] += norms
        state["count"] += weights

    def _grow_gs(self, params: Any, optimizers: Any, state: dict[str, Any], step: int) -> Any:
        # Cloning and splitting both add one Gaussian.
        room = self.max_gaussians - len(params["means"])
        gradients = state["grad2d"] / state["count"].clamp_min(1)
        grows = strongest(gradients, room) & (gradients > self.grow_grad2d)
        if self.long_axis:
            split_long_axis(params, optimizers, state, grows)
            return 0, int(grows.sum())
        state["grad2d"] *= grows
        return super()._grow_gs(params, optimizers, state, step)
