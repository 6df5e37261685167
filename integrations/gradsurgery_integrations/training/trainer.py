"""The training loop: one for every recipe, backbone and device."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsurgery import ReconciledOptimizer, make_rule
from gradsurgery_integrations.cameras import AltitudeBalancedSampler
from gradsurgery_integrations.losses import photometric_loss
from gradsurgery_integrations.scenes import Photo
from gradsurgery_integrations.splatting import (
    Exposure,
    few_view_dropout,
    late_decay,
    short_run_boost,
    to_unit_length,
)
from gradsurgery_integrations.training.backbones import build_backbone
from gradsurgery_integrations.training.backbones.protocol import Rendering, Setup
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.initial_points import extra_seeds, initial_points
from gradsurgery_integrations.training.photos import over
from gradsurgery_integrations.training.randomness import Randomness
from gradsurgery_integrations.training.recipes.schedule import Schedule
from gradsurgery_integrations.training.settings import Settings
from gradsurgery_integrations.training.start import adopt

_READ_AHEAD = 8  # views
_SHORT_MEMORY = (0.8, 0.99)


class Outcome(NamedTuple):
    """What a view leaves, besides its gradient and the backbone's statistics."""

    loss: Tensor
    exposure: Tensor | None = None  # its photo's new entry in the table


class Trainer:
    """A model with its sampler and optimizer. Building one checks every setting."""

    def __init__(self, capture: Capture, settings: Settings) -> None:
        settings.check()
        self.capture, self.settings = capture, settings
        self.steps, self.renders, self.seconds = 0, 0, 0.0
        self._started = 0.0
        recipe = settings.recipe
        self.schedule = Schedule(settings.budget.renders, recipe.views)
        self.sampler = AltitudeBalancedSampler(
            labels=capture.split(recipe.grouping).subset(capture.train),
            seed=settings.seed,
            pairing=recipe.drawing,
            views_per_step=recipe.views,
            ratio=recipe.ratio or None,
            world_size=1,
        )
        self.exposure = Exposure(capture.scene.poses[capture.train]) if recipe.exposure else None
        self.known_corrections: dict[int, Tensor] = {}  # by view, for a model read from a file
        self._rows = {index: row for row, index in enumerate(capture.train)}
        self.randomness = Randomness(settings.seed, capture.device)
        with self.randomness.active():
            self.backbone = build_backbone(settings.budget.backbone, self._setup())
        if settings.start is not None:
            adopt(self.backbone, settings.start.splats, same_scene=settings.start.same_scene)
        if recipe.short_memory:
            for optimizer in self.backbone.optimizers.values():
                optimizer.param_groups[0]["betas"] = _SHORT_MEMORY
        rule = make_rule(recipe.rule, **recipe.rule_arguments())
        self.optimizer = ReconciledOptimizer(
            self.backbone.optimizers,
            rule,
            recipe.scope,
            per_row=self.backbone.per_row,
            distributed="local",  # ranks exchange whole groups, where the wrapper would average
        )

    def _setup(self) -> Setup:
        capture, recipe = self.capture, self.settings.recipe
        cap = self.settings.budget.cap(capture.device.type)
        cameras = [capture.cameras[index] for index in capture.train]
        extras = extra_seeds(capture, recipe, cap)
        points, colors = initial_points(capture, cap - sum(len(seeds.points) for seeds in extras))
        held_out = tuple(capture.cameras[index] for index in capture.scored)
        return Setup(points, colors, cameras, recipe, self.schedule, cap, extras, held_out)

    @property
    def finished(self) -> bool:
        return self.renders >= self.settings.budget.renders

    def parameters(self) -> list[Tensor]:
        return [value for group in self.optimizer.param_groups for value in group["params"]]

    def train_until(self, renders: int, pause: Callable[[], bool] = lambda: False) -> None:
        """Step until `renders` views are rendered in all, or until `pause` says so after a step."""
        self._started = self._clock()
        with self.randomness.active():
            while self.renders < renders and not self.finished:
                self._step()
                if pause():
                    break
        self.seconds += self._clock() - self._started

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For work during a `pause` that is not training, and so not part of `seconds`."""
        stopped = self._clock()
        yield
        self._started += self._clock() - stopped

    def _step(self) -> None:
        self._set_learning_rates()
        left = self.settings.budget.renders - self.renders
        views = dict(list(next(self.sampler).items())[:left])
        self._read_ahead([*views.values(), *self.sampler.upcoming(_READ_AHEAD)])
        outcomes, fitted = self._backward_each(list(views.values())), {}
        for (_, view), outcome in zip(self.optimizer.grouped(views), outcomes, strict=True):
            self.optimizer.record_loss(outcome.loss)
            self.sampler.record_loss(view, outcome.loss)
            if outcome.exposure is not None:
                fitted[view] = outcome.exposure
        if self.exposure is not None:
            for view, entry in fitted.items():
                self.exposure.set_entry(view, entry)
        if self.settings.recipe.unit_length:
            to_unit_length(self.parameters())
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.backbone.after_step(self.steps)
        self.steps += 1
        self.renders += len(views)

    def _read_ahead(self, views: list[int]) -> None:
        self.capture.photos.read_ahead(self.capture.train[view] for view in views)

    def _backward_each(self, views: list[int]) -> Iterator[Outcome]:
        """Put each view's gradient into `.grad` as its outcome is asked for."""
        return map(self._backward, views)

    def _backward(self, view: int) -> Outcome:
        """No view depends on the others of its step, so that any rank can take it."""
        before = None if self.exposure is None else self.exposure.entry(view)
        rendering, loss = self.view_loss(self.capture.train[view], learning=True)
        self.backbone.watch(rendering, self.steps)
        loss.backward()
        if self.exposure is None or before is None:
            return Outcome(loss.detach())
        fitted = self.exposure.entry(view)
        self.exposure.set_entry(view, before)
        return Outcome(loss.detach(), fitted)

    def view_loss(self, index: int, *, learning: bool = False) -> tuple[Rendering, Tensor]:
        """A view's render and loss. Unless it is for `learning`, nothing is changed or hidden."""
        photo = self.capture.photos[index]
        dropout = learning and self.settings.recipe.few_view_dropout
        rendering = self.backbone.render(self.capture.cameras[index], dropout=dropout)
        background: Tensor | float = self.capture.background
        if photo.alpha is not None:  # against a fixed colour, splats of that colour would pass
            background = torch.rand(3, device=self.capture.device)
        image, target = rendering.over(background), over(photo, background)
        if self.exposure is not None:
            if learning:
                progress, mask = self.steps / self.schedule.steps, _opaque_pixels(photo)
                row = self._rows[index]
                exposed = self.exposure.fit(image, target, row, progress=progress, mask=mask)
            else:
                exposed = self.expose(image, index)
            image = sparing_background(image, exposed, rendering, photo)
        loss = photometric_loss(image, target, photo.mask)
        return rendering, loss if rendering.penalty is None else loss + rendering.penalty

    def _skip_draws(self, index: int) -> None:
        """Draw what `view_loss` would in learning from a view, where another rank does that."""
        capture = self.capture
        if self.settings.recipe.few_view_dropout:
            opacities = torch.empty(self.backbone.gaussians, device=capture.device)
            few_view_dropout(opacities, views=len(capture.train))
        if capture.scene.sources[index].image.has_alpha and capture.photos[index].alpha is not None:
            torch.rand(3, device=capture.device)

    def correction(self, index: int) -> Tensor | None:
        """A view's exposure: its own if it is trained on, and else predicted from its pose."""
        if self.exposure is None:
            return self.known_corrections.get(index)
        if index in self._rows:
            return self.exposure.of_photo(self._rows[index])
        return self.exposure.of_view(self.capture.scene.views[index].camera_to_world)

    def expose(self, image: Tensor, index: int) -> Tensor:
        correction = self.correction(index)
        return image if correction is None else Exposure.apply(image, correction)

    def _set_learning_rates(self) -> None:
        recipe, progress = self.settings.recipe, self.steps / self.schedule.steps
        factor = recipe.lr_scale * late_decay(progress, recipe.late_decay)
        size = {"steps": self.schedule.steps, "views": len(self.capture.train)}
        decay = self.schedule.decay(self.steps, fitted=recipe.fit_decay)
        for name, rate in self.backbone.learning_rates(decay).items():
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
            "exposure": self.exposure and self.exposure.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_model(state)
        self.optimizer.load_state_dict(state["optimizer"])
        self.sampler.load_state_dict(state["sampler"])
        self.randomness.states.update(state["randomness"])

    def load_model(self, state: dict[str, Any]) -> None:
        """The part of a state that decides how the model looks."""
        self.steps, self.renders, self.seconds = state["progress"]
        self.backbone.load_state_dict(state["backbone"])
        if self.exposure is not None:
            self.exposure.load_state_dict(state["exposure"])


def sparing_background(
    image: Tensor, exposed: Tensor, rendering: Rendering, photo: Photo
) -> Tensor:
    """`exposed`, but for the background of a transparent photo, which no camera saw."""
    return exposed if photo.alpha is None else image.lerp(exposed, rendering.alpha)


def _opaque_pixels(photo: Photo) -> Tensor | None:
    if photo.alpha is None:
        return photo.mask
    return photo.alpha == 1 if photo.mask is None else (photo.alpha == 1) & photo.mask
