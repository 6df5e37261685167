"""The decoders, from anchors to the Gaussians that one camera sees."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

GAUSSIANS_PER_ANCHOR = 10
FEATURES = 32
_INPUTS = FEATURES + 4  # and the direction and distance from the camera
_HIDDEN = 32
# What each MLP puts out for one Gaussian.
DECODERS = {"opacity_mlp": (1,), "color_mlp": (3,), "shape_mlp": (3, 4)}
# A Gaussian that is switched off gets no gradient. Without this, half would start that way.
_INITIAL_OPACITY = 0.3


class Gaussians(NamedTuple):
    """Activated Gaussians in the rasterizer's order. Those of one anchor are consecutive rows."""

    means: Tensor
    quats: Tensor
    scales: Tensor
    opacities: Tensor  # 0 where the view switches a Gaussian off, which makes rasterizers skip it
    colors: Tensor


def new_decoder(name: str) -> Tensor:
    """A two-layer MLP as one flat tensor, so that it is reconciled and stepped in one piece."""
    layers = [torch.nn.Linear(inputs, outputs) for outputs, inputs in _layer_shapes(name)]
    if name == "opacity_mlp":
        layers[1].bias.data += _INITIAL_OPACITY
    return torch.cat([value.detach().flatten() for layer in layers for value in layer.parameters()])


def positions(params: Mapping[str, Tensor]) -> Tensor:
    """The Gaussians' means, which are the same from every view."""
    anchors, reach = params["anchors"], _for_each_gaussian(params["offset_scales"].exp())
    centres = torch.cat([anchors] * GAUSSIANS_PER_ANCHOR, dim=1)
    return torch.addcmul(centres, params["offsets"].flatten(1), reach).view(-1, 3)


def decode(params: Mapping[str, Tensor], eye: Tensor) -> Gaussians:
    rays = params["anchors"] - eye
    distances = rays.norm(dim=1, keepdim=True).clamp_min_(1e-12)
    inputs = torch.cat([params["features"], rays / distances, distances.log1p()], dim=1)
    opacities, colors, sizes, quats = _run_decoders(params, inputs)
    scales = sizes.sigmoid() * _for_each_gaussian(params["scales"].exp())
    return Gaussians(
        positions(params),
        quats.view(-1, 4),
        scales.view(-1, 3),
        opacities.tanh().relu().view(-1),
        colors.sigmoid().view(-1, 3),
    )


def _for_each_gaussian(vectors: Tensor) -> Tensor:
    """Repeat each anchor's vector. torch broadcasts and sums slowly over an axis of three."""
    return vectors @ _repeater(vectors.device)


@functools.cache
def _repeater(device: torch.device) -> Tensor:
    return torch.eye(3, device=device).repeat(1, GAUSSIANS_PER_ANCHOR)


def _layer_shapes(name: str) -> list[tuple[int, int]]:
    heads = [(GAUSSIANS_PER_ANCHOR * width, _HIDDEN) for width in DECODERS[name]]
    return [(_HIDDEN, _INPUTS), *heads]


def _layers(name: str, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
    shapes = _layer_shapes(name)
    pieces = flat.split([size for rows, columns in shapes for size in (rows * columns, rows)])
    return list(zip(map(Tensor.view, pieces[::2], shapes), pieces[1::2], strict=True))


def _run_decoders(params: Mapping[str, Tensor], inputs: Tensor) -> list[Tensor]:
    decoders = [_layers(name, params[name]) for name in DECODERS]
    # The first layers share their input, so they run as one.
    weight, bias = map(torch.cat, zip(*(layers[0] for layers in decoders), strict=True))
    hidden = linear(inputs, weight, bias).relu_().split(_HIDDEN, dim=1)
    return [
        linear(units, *head)
        for units, layers in zip(hidden, decoders, strict=True)
        for head in layers[1:]
    ]
