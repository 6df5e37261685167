"""Pieces that backbones share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Adam, Optimizer

from gradsurgery_integrations.raster import rasterization
from gradsurgery_integrations.splatting import few_view_dropout
from gradsurgery_integrations.training.backbones.camera import Camera
from gradsurgery_integrations.training.backbones.protocol import Rendering

_SH_CONSTANT = 0.28209479177387814


def adam(parameters: Iterable[Tensor]) -> Adam:
    """Adam as 3DGS sets it up. The trainer sets the learning rate on every step."""
    listed = list(parameters)
    return Adam(listed, eps=1e-15, fused=listed[0].is_cuda or torch.__version__ >= "2.4")


def color_to_sh0(colors: Tensor) -> Tensor:
    return ((colors - 0.5) / _SH_CONSTANT)[:, None, :]


def neighbour_distances(points: Tensor) -> Tensor:
    """The root mean square distance from each point to its three nearest neighbours."""
    array = points.cpu().numpy()
    distances = torch.from_numpy(KDTree(array).query(array, k=min(4, len(array)))[0][:, 1:])
    return distances.square().mean(dim=1).sqrt().clamp_min(1e-6).to(points)


def nearest_distances(points: Tensor, others: Tensor) -> Tensor:
    """The distance from each point to the nearest of `others`."""
    distances = KDTree(others.cpu().numpy()).query(points.cpu().numpy())[0]
    return torch.from_numpy(distances).clamp_min(1e-6).to(points)


def rasterize(
    camera: Camera,
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor | tuple[Tensor, Tensor],
    *,
    antialiased: bool,
    dropout_views: int | None = None,
    **options: Any,
) -> Rendering:
    """Render activated Gaussians. `info` is unpacked: its tensors are (1, N, ...)."""
    if dropout_views is not None:
        opacities = few_view_dropout(opacities, views=dropout_views)
    rgb, alpha, info = rasterization(
        means,
        quats,
        scales,
        opacities,
        colors,
        camera.world_to_camera,
        camera.intrinsics,
        camera.width,
        camera.height,
        near_plane=camera.near_plane,
        packed=False,
        rasterize_mode="antialiased" if antialiased else "classic",
        eps2d=0.1 if antialiased else 0.3,  # the blur's variance in Mip-Splatting, and in 3DGS
        **options,
    )
    # squeeze, unlike indexing, has a backward pass that copies nothing
    return Rendering(rgb.squeeze(0), alpha.squeeze(0), info)


def drawn(info: dict[str, Any]) -> Tensor:
    """Which Gaussians the rasterizer did not cull."""
    radii = info["radii"][0]
    return torch.minimum(radii[:, 0], radii[:, 1]) > 0


def screen_gradients(info: dict[str, Any]) -> Tensor:
    """The norm of each Gaussian's gradient by its position, on a screen from -1 to 1."""
    gradient = info["means2d"].grad[0]
    return torch.hypot(gradient[:, 0] * (info["width"] / 2), gradient[:, 1] * (info["height"] / 2))


def replace_parameters(
    params: MutableMapping[str, Parameter],
    optimizers: Mapping[str, Optimizer],
    values: Mapping[str, Tensor],
) -> None:
    """Swap in tensors of any shape, each for the only parameter of its optimizer."""
    for name, value in values.items():
        old = params[name]
        params[name] = Parameter(value.to(old.device), requires_grad=old.requires_grad)
        if name in optimizers:
            optimizer = optimizers[name]
            optimizer.param_groups[0]["params"] = [params[name]]
            if old in optimizer.state:
                optimizer.state[params[name]] = optimizer.state.pop(old)


def strongest(scores: Tensor, room: int) -> Tensor:
    """A mask of the `room` highest scores: who may grow under the cap."""
    chosen = scores.topk(min(max(room, 0), len(scores))).indices
    return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, chosen, True)
