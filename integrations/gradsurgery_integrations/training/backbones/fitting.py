"""Plain Gaussians fitted to the renders of another model."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import l1_loss

from gradsurgery_integrations.losses import photometric_loss
from gradsurgery_integrations.training.backbones import parts
from gradsurgery_integrations.training.backbones.camera import Camera
from gradsurgery_integrations.training.backbones.protocol import Rendering, Setup
from gradsurgery_integrations.training.backbones.vanilla import Vanilla

_FITTING_SHARE = 0.1  # steps of fitting for each render of training
_FEWEST_STEPS = 100  # or half the run's renders, if that is less
# Adam's first steps move everything by its whole rate, which undoes a start that is nearly right.
_WARM_UP_STEPS = 20
_RATE_FACTORS = {"shN": 5, "scales": 2}
_MAX_OPACITY_LOGIT = 3.0


def plain_model(splats: Mapping[str, Tensor], setup: Setup) -> Vanilla:
    """A copy of exported Gaussians as a model, which renders with the filter of `setup`."""
    # Only its renderer and optimizers are wanted, so it starts from the fewest points it can.
    small = replace(setup, points=setup.points[:4], colors=setup.colors[:4], extra_seeds=())
    model = Vanilla(small)
    copies = {name: value.clone() for name, value in splats.items()}
    parts.replace_parameters(model.params, model.optimizers, copies)
    return model


def for_stock_filter(model: Vanilla) -> Vanilla:
    """Gaussians that look like an antialiased `model` under the screen filter of 3DGS.

    That filter widens what is thinner than a pixel without making it fainter.
    """
    setup = model.setup
    stock = replace(setup, recipe=replace(setup.recipe, antialiased=False))
    refitted = plain_model(model.export(), stock)
    # Saturated opacities have no gradient to come down by.
    refitted.params["opacities"].data.clamp_(max=_MAX_OPACITY_LOGIT)
    # Fitted at the photos' size alone, Gaussians shrink until a closer look shows gaps.
    places = random.Random(0)
    close_ups = [camera.zoomed(2, places.random(), places.random()) for camera in setup.cameras]
    fit(refitted, model.render, setup.cameras * 2 + close_ups)
    return refitted


@torch.no_grad()
def fit(model: Vanilla, target: Callable[[Camera], Rendering], cameras: Sequence[Camera]) -> None:
    """Train `model` briefly on what `target` shows these cameras."""
    cameras = random.Random(0).sample(cameras, len(cameras))
    renders = model.setup.schedule.renders
    steps = max(int(renders * _FITTING_SHARE), min(renders // 2, _FEWEST_STEPS))
    for step in range(steps if model.gaussians else 0):
        camera = cameras[step % len(cameras)]
        wanted = target(camera)
        with torch.enable_grad():
            found = model.render(camera)
            loss = photometric_loss(found.rgb, wanted.rgb) + l1_loss(found.alpha, wanted.alpha)
            loss.backward()
        factor = 2 * (1 - step / steps)  # a short fit: larger steps than training, fading out
        factor *= min(1, (step + 1) / _WARM_UP_STEPS)
        for name, rate in model.learning_rates(0).items():
            optimizer = model.optimizers[name]
            optimizer.param_groups[0]["lr"] = rate * factor * _RATE_FACTORS.get(name, 1)
            optimizer.step()
            optimizer.zero_grad()
