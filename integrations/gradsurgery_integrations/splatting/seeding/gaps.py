"""Gaussians for plain walls and ground, where no features were found to match."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, pad

from gradsurgery_integrations.splatting.seeding.seeds import (
    Seeds,
    check_cameras,
    checked_images,
    in_image,
    sampled_points,
)

_CELL = 0.05  # focal lengths
_MAX_CELLS = 64  # along a side, for very wide lenses
_SAMPLES = 10  # along a cell's side, so that texture is judged alike at any resolution
_MAX_TEXTURE = 0.05
_MIN_GAP = 0.7  # cells
_NEIGHBOURS = 4
_OPACITY = 0.3


def fill_gaps(points: Tensor, viewmats: Tensor, Ks: Tensor, images: Iterable[Tensor]) -> Seeds:
    """A Gaussian for each plain patch of a photo that has no point, at its neighbours' depth.

    Textured patches are left alone: there, a wrong depth would show in every other view.
    The arguments are the first four of `backdrop`.
    """
    points = sampled_points(points)
    check_cameras(viewmats, Ks)
    found = points.new_zeros(0, 7)  # position, colour and size
    for view, image in enumerate(checked_images(images, viewmats)):
        viewmat, intrinsics = viewmats[view], Ks[view]
        _, pixels, depths = in_image(points, viewmat, intrinsics, image)
        if len(pixels) < 2 * _NEIGHBOURS:
            continue
        cell = _CELL * float(intrinsics[0, 0])
        centres, colors = _plain_cells(image, cell)
        taken = torch.cat([pixels, in_image(found[:, :3], viewmat, intrinsics, image)[1]])
        bare = torch.cdist(centres, taken).amin(dim=1) > _MIN_GAP * cell
        centres, colors = centres[bare], colors[bare]
        nearest = torch.cdist(centres, pixels).topk(_NEIGHBOURS, largest=False).indices
        depths = depths[nearest].median(dim=1, keepdim=True).values
        local = depths * pad(centres, (0, 1), value=1.0) @ intrinsics.inverse().T
        placed = (local - viewmat[:3, 3]) @ viewmat[:3, :3].inverse().T
        found = torch.cat([found, torch.cat([placed, colors, depths * _CELL / 2], dim=1)])
    return Seeds(found[:, :3], found[:, 3:6], found[:, 6], torch.full_like(found[:, 6], _OPACITY))


def _plain_cells(image: Tensor, cell: float) -> tuple[Tensor, Tensor]:
    """The centres and mean colours of the cells with little texture and no pixel left out."""
    height, width, _ = image.shape
    rows, columns = (min(max(round(side / cell), 1), _MAX_CELLS) for side in (height, width))
    planes = torch.cat([image[..., :3], (image[..., 3:] < 1).to(image)], dim=2).permute(2, 0, 1)
    samples = adaptive_avg_pool2d(planes, (rows * _SAMPLES, columns * _SAMPLES))
    cells = samples.reshape(-1, rows, _SAMPLES, columns, _SAMPLES).permute(1, 3, 0, 2, 4)
    colors, left_out = cells[:, :, :3], cells[:, :, 3:]
    across, down = (colors.diff(dim=dim).abs().mean(dim=(2, 3, 4)) for dim in (3, 4))
    plain = (across + down < _MAX_TEXTURE) & (left_out.sum(dim=(2, 3, 4)) == 0)
    centres = (plain.nonzero().flip(1) + 0.5) * image.new_tensor([width / columns, height / rows])
    return centres, colors[plain].mean(dim=(2, 3))
