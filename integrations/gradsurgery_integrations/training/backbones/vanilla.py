"""3D Gaussian Splatting (Kerbl et al., 2023) with its published settings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import pad

from gradsurgery_integrations.splatting import Seeds, limit_backdrop
from gradsurgery_integrations.training.backbones import parts
from gradsurgery_integrations.training.backbones.camera import Camera
from gradsurgery_integrations.training.backbones.capped_strategy import CappedStrategy
from gradsurgery_integrations.training.backbones.contribution import ContributionPruning
from gradsurgery_integrations.training.backbones.protocol import Rendering, Setup
from gradsurgery_integrations.training.backbones.size_limit import SizeLimit

_WIDEST_START = 0.03  # radians, from the nearest camera
_MEASURE_EVERY = 25  # steps between updates of the size limit


class Vanilla:
    """The 3DGS backbone."""

    strategy_class: type[CappedStrategy] = CappedStrategy
    per_row = ()

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        seeds = _seeds(setup)
        count = len(seeds.points)
        initial = {
            "means": seeds.points.clone(),
            "scales": seeds.sizes.log()[:, None].repeat(1, 3),
            "quats": seeds.points.new_tensor([1, 0, 0, 0]).repeat(count, 1),
            "opacities": seeds.opacities.logit(),
            "sh0": parts.color_to_sh0(seeds.colors),
            # Widened as each degree comes into use, so that nothing is spent on it before.
            "shN": seeds.points.new_zeros(count, 0, 3),
        }
        self.params = {name: Parameter(value) for name, value in initial.items()}
        self.optimizers = {name: parts.adam([value]) for name, value in self.params.items()}
        self.strategy = self.strategy_class(
            setup.schedule,
            setup.max_gaussians,
            long_axis=setup.recipe.long_axis_split,
            max_size=0.1 if setup.recipe.prune_large else math.inf,
        )
        self._pruning = ContributionPruning(setup.schedule, len(setup.cameras))
        self.statistics: dict[str, Any] = {}
        self._watched: list[dict[str, Any]] = []
        cameras = [*setup.cameras, *setup.held_out]
        self._size_limit = SizeLimit(cameras) if setup.recipe.size_limit else None
        self._largest_scales = initial["scales"][:0]

    @property
    def gaussians(self) -> int:
        return len(self.params["means"])

    @property
    def sh_degree(self) -> int:
        return math.isqrt(self.params["shN"].shape[1] + 1) - 1

    def learning_rates(self, progress: float) -> dict[str, float]:
        return {
            "means": 1.6e-4 * 0.01**progress,
            "scales": 5e-3,
            "quats": 1e-3,
            "opacities": 5e-2,
            "sh0": 2.5e-3,
            "shN": 2.5e-3 / 20,
        }

    def render(self, camera: Camera, *, dropout: bool = False) -> Rendering:
        params = self.params
        return parts.rasterize(
            camera,
            params["means"],
            params["quats"],
            params["scales"].exp(),
            params["opacities"].sigmoid(),
            (params["sh0"], params["shN"]) if self.sh_degree else params["sh0"],
            antialiased=self.setup.recipe.antialiased,
            dropout_views=len(self.setup.cameras) if dropout else None,
            sh_degree=self.sh_degree,
        )

    def watch(self, rendering: Rendering, step: int) -> None:
        if step < self.setup.schedule.refine_stop:
            rendering.info["means2d"].retain_grad()
            self._watched.append(rendering.info)

    def take_sums(self) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        self._add_watched(sums)
        return sums

    def add_sums(self, sums: Mapping[str, Tensor]) -> None:
        for name, values in sums.items():
            self.statistics[name] = self.statistics.get(name, 0) + values

    def _add_watched(self, sums: dict[str, Any]) -> None:
        for info in self._watched:
            self.strategy.add_view(sums, info)
        self._watched.clear()

    def after_step(self, step: int) -> None:
        if self.setup.recipe.backdrop:
            limit_backdrop(self.params["means"], self.params["scales"], extent=1.0)
        self._add_watched(self.statistics)
        if step < self.setup.schedule.refine_stop:
            if self.setup.recipe.prune_unused:
                self._pruning.after_step(self.params, self.optimizers, self.statistics, step)
            self.strategy.refine(self.params, self.optimizers, self.statistics, step)
        if self._size_limit is not None:
            self._narrow(self._size_limit, step)
        degree = min(self.setup.schedule.sh_degree(step + 1), self.setup.recipe.sh_degree)
        if degree > self.sh_degree:
            self._widen_harmonics(degree)

    def _narrow(self, limit: SizeLimit, step: int) -> None:
        # Gaussians move slowly, but refining reorders them.
        if step % _MEASURE_EVERY == 0 or step % self.setup.schedule.refine_every == 0:
            self._largest_scales = limit.at(self.params["means"])
        self.params["scales"].data.clamp_(max=self._largest_scales)

    def _widen_harmonics(self, degree: int) -> None:
        wider = _padded(self.params["shN"].detach(), degree)
        parts.replace_parameters(self.params, self.optimizers, {"shN": wider})
        for moments in self.optimizers["shN"].state.values():
            for key in moments.keys() - {"step"}:
                moments[key] = _padded(moments[key], degree)

    def export(self) -> dict[str, Tensor]:
        return {name: value.detach() for name, value in self.params.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "params": self.export(),
            "statistics": self.statistics,
            "largest_scales": self._largest_scales,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts.replace_parameters(self.params, self.optimizers, state["params"])
        if "largest_scales" in state:  # not in checkpoints of format 1
            self._largest_scales = state["largest_scales"].to(self.setup.points.device)
        self.statistics = {
            name: value.to(self.setup.points.device) if isinstance(value, Tensor) else value
            for name, value in state["statistics"].items()
        }


def _seeds(setup: Setup) -> Seeds:
    sizes, opacity = parts.neighbour_distances(setup.points), 0.1
    if setup.recipe.sharp_start:
        # A stray point has distant neighbours, and would start as a cloud over whole images.
        positions = torch.stack([camera.position for camera in setup.cameras])
        widest = _WIDEST_START * parts.nearest_distances(setup.points, positions)
        sizes, opacity = torch.minimum(0.4 * sizes, widest), 0.3
    seeds = Seeds(setup.points, setup.colors, sizes, torch.full_like(sizes, opacity))
    return Seeds(*map(torch.cat, zip(seeds, *setup.extra_seeds, strict=True)))


def _padded(harmonics: Tensor, degree: int) -> Tensor:
    return pad(harmonics, (0, 0, 0, (degree + 1) ** 2 - 1 - harmonics.shape[1]))
