"""The training loop: one for every recipe, backbone and device."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsurgery import ReconciledOptimizer, make_rule
from gradsurgery_integrations.cameras import AltitudeBalancedSampler
from gradsurgery_integrations.losses import photometric_loss
from gradsurgery_integrations.splatting import late_decay, short_run_boost
from gradsurgery_integrations.training.backbones import build_backbone
from gradsurgery_integrations.training.backbones.protocol import Rendering, Setup
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.initial_points import extra_seeds, initial_points
from gradsurgery_integrations.training.photos import over
from gradsurgery_integrations.training.randomness import Randomness
from gradsurgery_integrations.training.recipes.schedule import Schedule
from gradsurgery_integrations.training.settings import Settings

_READ_AHEAD = 8  # views


class Trainer:
    """A model with its sampler and optimizer. Building one checks every setting."""

    def __init__(self, capture: Capture, settings: Settings) -> None:
        settings.check()
        self.capture, self.settings = capture, settings
        self.steps, self.renders, self.seconds = 0, 0, 0.0
        recipe = settings.recipe
        self.schedule = Schedule(settings.budget.renders, recipe.views_per_step)
        self.sampler = AltitudeBalancedSampler(
            labels=capture.split(recipe.grouping).subset(capture.train),
            seed=settings.seed,
            pairing=recipe.pairing,
            views_per_step=recipe.views_per_step,
            ratio=recipe.ratio or None,
            world_size=1,
        )
        self.randomness = Randomness(settings.seed, capture.device)
        with self.randomness.active():
            self.backbone = build_backbone(settings.budget.backbone, self._setup())
        rule = make_rule(recipe.rule, **recipe.rule_arguments())
        self.optimizer = ReconciledOptimizer(
            self.backbone.optimizers, rule, recipe.scope, per_row=self.backbone.per_row
        )

    def _setup(self) -> Setup:
        capture, recipe = self.capture, self.settings.recipe
        cap = self.settings.budget.cap(capture.device.type)
        cameras = [capture.cameras[index] for index in capture.train]
        extras = extra_seeds(capture, recipe, cap)
        points, colors = initial_points(capture, cap - sum(len(seeds.points) for seeds in extras))
        return Setup(points, colors, cameras, recipe, self.schedule, cap, extras)

    @property
    def finished(self) -> bool:
        return self.renders >= self.settings.budget.renders

    def parameters(self) -> list[Tensor]:
        return [value for group in self.optimizer.param_groups for value in group["params"]]

    def train_until(self, renders: int, pause: Callable[[], bool] = lambda: False) -> None:
        """Step until `renders` views are rendered in all, or until `pause` says so after a step."""
        started = self._clock()
        with self.randomness.active():
            while self.renders < renders and not self.finished:
                self._step()
                if pause():
                    break
        self.seconds += self._clock() - started

    def _step(self) -> None:
        self._set_learning_rates()
        dropout = self.settings.recipe.few_view_dropout
        left = self.settings.budget.renders - self.renders
        views = dict(list(next(self.sampler).items())[:left])
        coming = [*views.values(), *self.sampler.upcoming(_READ_AHEAD)]
        self.capture.photos.read_ahead(self.capture.train[view] for view in coming)
        for _, view in self.optimizer.grouped(views):
            rendering, loss = self.view_loss(self.capture.train[view], dropout=dropout)
            self.backbone.watch(rendering, self.steps)
            loss.backward()
            self.optimizer.record_loss(loss.detach())
            self.sampler.record_loss(view, loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.backbone.after_step(self.steps)
        self.steps += 1
        self.renders += len(views)

    def view_loss(self, index: int, *, dropout: bool = False) -> tuple[Rendering, Tensor]:
        photo = self.capture.photos[index]
        rendering = self.backbone.render(self.capture.cameras[index], dropout=dropout)
        background: Tensor | float = self.capture.background
        if photo.alpha is not None:  # against a fixed colour, splats of that colour would pass
            background = torch.rand(3, device=self.capture.device)
        loss = photometric_loss(rendering.over(background), over(photo, background), photo.mask)
        return rendering, loss if rendering.penalty is None else loss + rendering.penalty

    def _set_learning_rates(self) -> None:
        recipe, progress = self.settings.recipe, self.steps / self.schedule.steps
        factor = recipe.lr_scale * late_decay(progress, recipe.late_decay)
        size = {"steps": self.schedule.steps, "views": len(self.capture.train)}
        for name, rate in self.backbone.learning_rates(progress).items():
            boost = short_run_boost(name, self.steps, **size) if recipe.boost else 1
            for group in self.backbone.optimizers[name].param_groups:
                group["lr"] = rate * factor * boost

    def _clock(self) -> float:
        if self.capture.device.type == "cuda":
            torch.cuda.synchronize(self.capture.device)
        return time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return {
            "progress": (self.steps, self.renders, self.seconds),
            "backbone": self.backbone.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "sampler": self.sampler.state_dict(),
            "randomness": dict(self.randomness.states),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.renders, self.seconds = state["progress"]
        self.backbone.load_state_dict(state["backbone"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.sampler.load_state_dict(state["sampler"])
        self.randomness.states.update(state["randomness"])
