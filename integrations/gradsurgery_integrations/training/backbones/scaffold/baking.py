"""Plain Gaussians that look like a Scaffold-GS model, for viewers that run no networks."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import l1_loss, normalize

from gradsurgery_integrations.training.backbones import parts
from gradsurgery_integrations.training.backbones.protocol import Setup
from gradsurgery_integrations.training.backbones.scaffold.decoding import (
    GAUSSIANS_PER_ANCHOR,
    decode,
    positions,
)
from gradsurgery_integrations.training.backbones.scaffold.statistics import in_view
from gradsurgery_integrations.training.backbones.vanilla import Vanilla
from gradsurgery_integrations.training.camera import Camera

_MIN_OPACITY = 1 / 255  # rasterizers skip anything fainter
_FITTING_SHARE = 0.1  # steps of fitting for each render of training


def bake(params: Mapping[str, Tensor], setup: Setup) -> dict[str, Tensor]:
    """Average what the training cameras decode, then fit that to the model's own renders."""
    cameras = random.Random(0).sample(setup.cameras, len(setup.cameras))
    # Only its renderer and optimizers are wanted, so it starts from the fewest points it can.
    plain = Vanilla(replace(setup, points=setup.points[:4], colors=setup.colors[:4]))
    parts.replace_parameters(
        plain.params, plain.optimizers, _averaged(params, cameras, setup.recipe.sh_degree)
    )
    steps = int(setup.schedule.renders * _FITTING_SHARE) if plain.gaussians else 0
    for step in range(steps):
        camera = cameras[step % len(cameras)]
        target = parts.rasterize(
            camera, *decode(params, camera.position), antialiased=setup.recipe.antialiased
        )
        with torch.enable_grad():
            rendering = plain.render(camera)
            (l1_loss(rendering.rgb, target.rgb) + l1_loss(rendering.alpha, target.alpha)).backward()
        factor = 2 * (1 - step / steps)  # a short fit: larger steps than training, fading out
        for name, rate in plain.learning_rates(0).items():
            optimizer = plain.optimizers[name]
            optimizer.param_groups[0]["lr"] = rate * factor * (5 if name == "shN" else 1)
            optimizer.step()
            optimizer.zero_grad()
    return plain.export()


def _averaged(
    params: Mapping[str, Tensor], cameras: Sequence[Camera], sh_degree: int
) -> dict[str, Tensor]:
    """Opacity is the mean over the views of an anchor. The rest is weighted by opacity too."""
    means = positions(params)
    sums, views = means.new_zeros(len(means), 11), means.new_zeros(len(means))
    for camera in cameras:
        gaussians = decode(params, camera.position)
        info = parts.rasterize(camera, *gaussians, antialiased=False).info
        seen = in_view(params["anchors"], camera, parts.drawn(info))
        seen = seen.repeat_interleave(GAUSSIANS_PER_ANCHOR)
        quats = normalize(gaussians.quats)
        quats *= torch.where((quats * sums[:, :4]).sum(1, keepdim=True) < 0, -1, 1)  # q is -q
        values = [quats, gaussians.scales, gaussians.colors, means.new_ones(len(means), 1)]
        sums.addcmul_(torch.cat(values, 1), (gaussians.opacities * seen)[:, None])
        views += seen
    opacities = sums[:, -1] / views.clamp_min(1)
    kept = opacities >= _MIN_OPACITY
    quats, scales, colors = (sums[kept, :-1] / sums[kept, -1:]).split([4, 3, 3], dim=1)
    return {
        "means": means[kept],
        "scales": scales.clamp_min(1e-12).log(),
        "quats": normalize(quats),
        "opacities": opacities[kept].logit(eps=1e-3),
        "sh0": parts.color_to_sh0(colors),
        "shN": means.new_zeros(len(quats), (sh_degree + 1) ** 2 - 1, 3),
    }
