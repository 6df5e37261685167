"""The interface between the training loop and a backbone.

Everything is in the training frame, where the scene extent of 3DGS is 1. A backbone may draw
from torch's global generators: the trainer seeds them and keeps their state with the run.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from gradsurgery_integrations.splatting import Seeds
from gradsurgery_integrations.training.backbones.camera import Camera
from gradsurgery_integrations.training.recipes import Recipe
from gradsurgery_integrations.training.recipes.schedule import Schedule


@dataclass(frozen=True)
class Setup:
    """The one argument of a backbone's constructor. Tensors are on the training device."""

    points: Tensor  # (P, 3), with 4 <= P <= max_gaussians
    colors: Tensor  # (P, 3) in 0..1
    cameras: list[Camera]  # of the training views
    recipe: Recipe
    schedule: Schedule
    max_gaussians: int
    extra_seeds: tuple[Seeds, ...] = ()  # they fit under the cap together with the points
    held_out: tuple[Camera, ...] = ()  # only to know that nothing was where they stood


@dataclass(frozen=True)
class Rendering:
    """One rendered view."""

    rgb: Tensor  # (H, W, 3), over black
    alpha: Tensor  # (H, W, 1)
    info: dict[str, Any]  # the rasterizer's, and whatever the backbone adds for `watch`
    penalty: Tensor | None = None  # a regulariser, added to this view's loss

    def over(self, background: Tensor | float) -> Tensor:
        if isinstance(background, float) and background == 0:
            return self.rgb
        return self.rgb + background * (1 - self.alpha)


class Backbone(Protocol):
    """A splatting method: its parameters, its renderer and its densification."""

    @property
    def setup(self) -> Setup:
        """What it was built from."""

    @property
    def optimizers(self) -> Mapping[str, Optimizer]:
        """Adam optimizers by name. The objects stay the same; their parameters may be replaced."""

    @property
    def per_row(self) -> tuple[str, ...]:
        """The optimizers that row scope takes row by row. Empty if that is all of them."""

    @property
    def gaussians(self) -> int:
        """The count that `max_gaussians` caps."""

    def learning_rates(self, progress: float) -> Mapping[str, float]:
        """The published rate of each optimizer, at a share of its decay. Recipes scale these."""

    def render(self, camera: Camera, *, dropout: bool = False) -> Rendering:
        """Render a view and change nothing: evaluation and diagnostics call this too.

        With `dropout`, the opacities go through `few_view_dropout`.
        """

    def watch(self, rendering: Rendering, step: int) -> None:
        """Note a training view, before its backward pass."""

    def take_sums(self) -> dict[str, Tensor]:
        """What the watched views would add to the statistics. They are then no longer watched."""

    def add_sums(self, sums: Mapping[str, Tensor]) -> None:
        """Add the result of `take_sums`, which may be another rank's, before `after_step`."""

    def after_step(self, step: int) -> None:
        """Once per step, after the optimizers': add the watched views' statistics, grow, prune."""

    def export(self) -> Mapping[str, Tensor]:
        """Plain Gaussians: means, scales (log), quats, opacities (logit), sh0 and shN."""

    def state_dict(self) -> dict[str, Any]:
        """Parameters and statistics as tensors and plain types. The trainer saves Adam's state."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take CPU tensors of any length and put the new parameters into the optimizers."""
