"""Plain Gaussians that look like a Scaffold-GS model, for viewers that run no networks."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import normalize

from gradsurgery_integrations.training.backbones import parts
from gradsurgery_integrations.training.backbones.camera import Camera
from gradsurgery_integrations.training.backbones.fitting import fit, plain_model
from gradsurgery_integrations.training.backbones.protocol import Rendering, Setup
from gradsurgery_integrations.training.backbones.scaffold.decoding import (
    GAUSSIANS_PER_ANCHOR,
    decode,
    positions,
)
from gradsurgery_integrations.training.backbones.scaffold.statistics import in_view

_MIN_OPACITY = 1 / 255  # rasterizers skip anything fainter
_NEIGHBOURS = 5  # the camera itself is one
_FITTING_VIEWS = 500  # at least


def bake(params: Mapping[str, Tensor], setup: Setup) -> dict[str, Tensor]:
    """Average what the training cameras decode, then fit that to the model's own renders."""

    def render(camera: Camera) -> Rendering:
        gaussians = decode(params, camera.position)
        return parts.rasterize(camera, *gaussians, antialiased=setup.recipe.antialiased)

    plain = plain_model(_averaged(params, setup.cameras, setup.recipe.sh_degree), setup)
    fit(plain, render, _in_between(setup.cameras))
    return plain.export()


def _in_between(cameras: Sequence[Camera]) -> list[Camera]:
    """Cameras moved part of the way to a neighbour, so that the fit holds between photos too."""
    positions = torch.stack([camera.position for camera in cameras]).cpu().numpy()
    nearest = KDTree(positions).query(positions, min(_NEIGHBOURS, len(cameras)))[1].tolist()
    draws = random.Random(0)
    return [
        camera.moved(camera.position.lerp(cameras[draws.choice(near)].position, draws.random()))
        for _ in range(_FITTING_VIEWS // len(cameras) + 1)
        for camera, near in zip(cameras, nearest, strict=True)
    ]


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
