"""The autograd node from Gaussians to their screen-space records."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradsurgery_integrations._simd.kernels import Array, as_array, new_array
from gradsurgery_integrations.raster import harmonics, projection
from gradsurgery_integrations.raster.layout import COLOR, RECORD


@dataclass(frozen=True)
class ProjectionSettings:
    """The arguments of a projection that take no gradient."""

    viewmats: Array
    intrinsics: Array
    width: int
    height: int
    near_plane: float
    far_plane: float
    radius_clip: float
    eps2d: float
    antialiased: bool
    sh_degree: int | None
    packed: bool

    @functools.cached_property
    def cameras(self) -> list[Array]:
        pairs = zip(self.viewmats, self.intrinsics, strict=True)
        return [projection.pack_camera(*pair, self.width, self.height) for pair in pairs]

    @functools.cached_property
    def eyes(self) -> Array:
        try:
            return np.ascontiguousarray(np.linalg.inv(self.viewmats)[:, :3, 3])
        except np.linalg.LinAlgError:
            raise ValueError("viewmats must be invertible world-to-camera matrices") from None


def _coefficients(colors: Array, higher: Array | None) -> tuple[Array, int, Array, int]:
    """Flat degree-0 and higher coefficients, each with its stride per Gaussian."""
    flat, stride = colors.reshape(-1), 3 * colors.shape[1]
    if higher is None:
        return flat, stride, flat[3:], stride
    return flat, stride, higher.reshape(-1), 3 * higher.shape[1]


class _Project(torch.autograd.Function):
    """The node that gives means2d, records, radii, any packed rows, and boxes and depths.

    means2d repeats two columns of the records, so that it is a node of its own in the graph.
    """

    @staticmethod
    def forward(
        ctx: Any,
        settings: ProjectionSettings,
        means: Tensor,
        quats: Tensor,
        scales: Tensor,
        opacities: Tensor,
        colors: Tensor,
        higher: Tensor | None,
    ) -> tuple[Any, ...]:
        geometry = [as_array(tensor) for tensor in (means, quats, scales, opacities)]
        shape = len(settings.cameras), len(means)
        records, means2d, depths = (
            new_array(*shape, RECORD),
            new_array(*shape, 2),
            new_array(*shape),
        )
        radii, boxes = np.empty((*shape, 2), np.int32), np.empty((*shape, 4), np.int32)
        limits = settings.near_plane, settings.far_plane, settings.radius_clip, settings.eps2d
        for camera, *outputs in zip(
            settings.cameras, records, means2d, radii, depths, boxes, strict=True
        ):
            projection.project(*geometry, camera, *limits, settings.antialiased, *outputs)
        if settings.sh_degree is None:
            torch.from_numpy(records)[..., COLOR : COLOR + 3] = colors
        else:
            coefficients = _coefficients(
                as_array(colors), None if higher is None else as_array(higher)
            )
            used, rows = (settings.sh_degree + 1) ** 2 - 1, np.empty(len(means), np.int32)
            for eye, seen, table in zip(settings.eyes, depths, records, strict=True):
                harmonics.shade(
                    geometry[0],
                    eye,
                    *coefficients,
                    used,
                    seen,
                    rows,
                    new_array(len(means), 4),
                    table,
                )

        packed_rows = None
        if settings.packed:
            packed_rows = np.flatnonzero(depths > 0)
            means2d, radii = (
                array.reshape(-1, 2).take(packed_rows, 0) for array in (means2d, radii)
            )
        records_tensor = torch.from_numpy(records)
        ctx.save_for_backward(means, quats, scales, opacities, colors, higher, records_tensor)
        ctx.settings, ctx.depths, ctx.packed_rows = settings, depths, packed_rows
        return torch.from_numpy(means2d), records_tensor, radii, packed_rows, boxes, depths

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, d_means2d: Tensor, d_records: Tensor, *_: None
    ) -> tuple[Tensor | None, ...]:
        settings = ctx.settings
        arrays: list[Any] = [
            None if saved is None else as_array(saved) for saved in ctx.saved_tensors
        ]
        *inputs, records = arrays
        d_centres = as_array(d_means2d)
        if ctx.packed_rows is not None:
            packed, d_centres = d_centres, np.zeros((*ctx.depths.shape, 2), np.float32)
            d_centres.view(np.int64).reshape(-1)[ctx.packed_rows] = packed.view(np.int64)[:, 0]
        views = zip(ctx.depths, records, as_array(d_records), d_centres, strict=True)
        per_camera = (
            _backward_one(settings, index, inputs, *view) for index, view in enumerate(views)
        )
        gradients = next(per_camera)
        for others in per_camera:
            for gradient, other in zip(gradients, others, strict=True):
                gradient += other
        if settings.sh_degree is None:
            seen = torch.from_numpy(ctx.depths > 0)[..., None]
            d_colors = torch.where(seen, d_records[..., COLOR : COLOR + 3], 0.0)
            gradients.append(d_colors.sum_to_size(inputs[4].shape))
        return None, *gradients, *[None] * (len(inputs) - len(gradients))


project: Callable[..., tuple[Any, ...]] = _Project.apply


def _backward_one(
    settings: ProjectionSettings,
    index: int,
    inputs: list[Any],
    depths: Array,
    records: Array,
    d_records: Array,
    d_means2d: Array,
) -> list[Tensor]:
    """One camera's gradients for the geometry and, if there are any, the harmonics."""
    *geometry, colors, higher = inputs
    gradients = [new_array(*array.shape) for array in geometry]
    options = settings.cameras[index], settings.eps2d, settings.antialiased
    projection.project_backward(*geometry, *options, depths, d_records, d_means2d, *gradients)
    if settings.sh_degree is not None:
        d_colors = new_array(*colors.shape)
        d_higher = None if higher is None else new_array(*higher.shape)
        d_base, _, d_rest, _ = _coefficients(d_colors, d_higher)
        used, rows = (settings.sh_degree + 1) ** 2 - 1, np.empty(len(depths), np.int32)
        harmonics.shade_backward(
            geometry[0],
            settings.eyes[index],
            *_coefficients(colors, higher)[1:],
            used,
            depths,
            rows,
            *new_array(2, len(depths), 4),
            records,
            d_records,
            d_base,
            d_rest,
            gradients[0],
        )
        gradients += [d_colors] if d_higher is None else [d_colors, d_higher]
    return [torch.from_numpy(gradient) for gradient in gradients]
