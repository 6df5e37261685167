"""Scaffold-GS as a backbone of the training loop."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gradsurgery_integrations.training.backbones import parts
from gradsurgery_integrations.training.backbones.camera import Camera
from gradsurgery_integrations.training.backbones.protocol import Rendering, Setup
from gradsurgery_integrations.training.backbones.scaffold import anchors, baking, decoding
from gradsurgery_integrations.training.backbones.scaffold.decoding import GAUSSIANS_PER_ANCHOR
from gradsurgery_integrations.training.backbones.scaffold.statistics import Statistics

_VOLUME_WEIGHT = 1e-3
_INITIAL_SHARE = 0.8  # of the cap, at most, so that there is room to grow


class Scaffold:
    """Scaffold-GS (Lu et al., 2024, arXiv 2312.00109): anchors that networks decode.

    An anchor has a fixed position, a 32-value feature, ten offsets and two scales. The cap counts
    ten Gaussians for each. In row scope a row is an anchor, and each network is one unit.

    Anchors start one to a voxel of a quarter of the points' median spacing. From 5% to 50% of the
    run they grow in empty voxels of 16, 4 and 1 times that size. Those whose opacities sum to less
    than 0.005, on average over the views that see them, are pruned.

    It differs from the authors' code in these ways:

    - The networks get log(1 + distance / extent), since hybrid captures span many distances.
    - There is no feature bank and no appearance embedding.
    - The offsets' learning rate is 0.02 scene extents, and the loss gains 0.001 times the summed
      volume of the Gaussians drawn. The authors' values depend on the scene's units.
    - The opacity network's bias starts 0.3 higher, as Gaussians that start off get no gradient.
    - Growth is judged by a voxel's mean gradient, not by each Gaussian's.
    - Anchors out of view are decoded too, so that the host never waits for the GPU to select them.

    Viewers run no networks, so the PLY is baked: each Gaussian starts as the average of what the
    training cameras decode, and is fitted to the model's renders. It scores below the model. The
    fit is not counted in `seconds`, and has not run on a GPU.
    """

    per_row = ("features", "offsets", "offset_scales", "scales")

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.max_anchors = setup.max_gaussians // GAUSSIANS_PER_ANCHOR
        limit = math.ceil(_INITIAL_SHARE * self.max_anchors)
        initial, self.voxel = anchors.initial_anchors(setup.points, limit)
        initial |= {name: decoding.new_decoder(name).to(setup.points) for name in decoding.DECODERS}
        self.params = {
            name: Parameter(value, requires_grad=name != "anchors")
            for name, value in initial.items()
        }
        self.optimizers = {name: parts.adam([self.params[name]]) for name in self.learning_rates(0)}
        self.statistics = Statistics.zeros(self.params["anchors"])
        self._watched: list[dict[str, Any]] = []

    @property
    def gaussians(self) -> int:
        return len(self.params["anchors"]) * GAUSSIANS_PER_ANCHOR

    def learning_rates(self, progress: float) -> dict[str, float]:
        return {
            "features": 7.5e-3,
            # Published as 0.01 times the extent in the scene's own units, which we take to be 2.
            "offsets": 2e-2 * 0.01**progress,
            "offset_scales": 7e-3,
            "scales": 7e-3,
            "opacity_mlp": 2e-3 * 0.01**progress,
            "color_mlp": 8e-3 * (5e-5 / 8e-3) ** progress,
            "shape_mlp": 4e-3,
        }

    def render(self, camera: Camera, *, dropout: bool = False) -> Rendering:
        gaussians = decoding.decode(self.params, camera.position)
        rendering = parts.rasterize(
            camera,
            *gaussians,
            antialiased=self.setup.recipe.antialiased,
            dropout_views=len(self.setup.cameras) if dropout else None,
        )
        info = rendering.info | {"camera": camera, "decoded": gaussians.opacities.detach()}
        # Not prod(), whose backward pass looks for zeros and so waits for the GPU.
        x, y, z = gaussians.scales.unbind(1)
        volume = torch.dot(x * y * z, parts.drawn(info).float())
        return replace(rendering, info=info, penalty=_VOLUME_WEIGHT * volume)

    def watch(self, rendering: Rendering, step: int) -> None:
        if self.setup.schedule.refine_start <= step < self.setup.schedule.refine_stop:
            rendering.info["means2d"].retain_grad()
            self._watched.append(rendering.info)

    def take_sums(self) -> dict[str, Tensor]:
        if not self._watched:
            return {}
        sums = Statistics.zeros(self.params["anchors"])
        self._add_watched(sums)
        return sums._asdict()

    def add_sums(self, sums: Mapping[str, Tensor]) -> None:
        for name, values in sums.items():
            getattr(self.statistics, name).add_(values)

    @torch.no_grad()
    def _add_watched(self, sums: Statistics) -> None:
        for info in self._watched:
            sums.add(self.params["anchors"], info)
        self._watched.clear()

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        self._add_watched(self.statistics)
        schedule = self.setup.schedule
        growing = schedule.scaled(1_500) < step < schedule.refine_stop
        if growing and step % schedule.refine_every == 0:
            self._refine(views=schedule.refine_every * schedule.views_per_step)

    def _refine(self, views: int) -> None:
        kept = ~self.statistics.take_transparent(views)
        if not kept.any():  # with no anchor left, none could grow again
            kept = ~kept
        room = self.max_anchors - int(kept.sum())
        gradients = self.statistics.take_gradients(views)
        grown = anchors.grown_anchors(self.params, gradients, self.voxel, room)

        def resized(rows: Tensor) -> Tensor:
            return torch.cat([rows[kept], rows.new_zeros(len(grown["anchors"]), *rows.shape[1:])])

        values = {name: torch.cat([self.params[name][kept], new]) for name, new in grown.items()}
        parts.replace_parameters(self.params, self.optimizers, values)
        for name in self.per_row:
            for moments in self.optimizers[name].state.values():
                moments.update({key: resized(moments[key]) for key in moments.keys() - {"step"}})
        self.statistics = Statistics(*map(resized, self.statistics))

    def export(self) -> dict[str, Tensor]:
        return baking.bake(self._detached(), self.setup)

    def _detached(self) -> dict[str, Tensor]:
        return {name: value.detach() for name, value in self.params.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "params": self._detached(),
            "statistics": list(self.statistics),
            "voxel": self.voxel,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts.replace_parameters(self.params, self.optimizers, state["params"])
        device = self.setup.points.device
        self.statistics = Statistics(*(sums.to(device) for sums in state["statistics"]))
        self.voxel = state["voxel"]
