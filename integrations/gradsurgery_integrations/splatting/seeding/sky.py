"""Distant Gaussians for what has no sparse points, above all the sky."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from gradsurgery_integrations.splatting.seeding.seeds import (
    Seeds,
    check_cameras,
    checked_images,
    in_image,
    sampled_points,
)

_DIRECTIONS = 1000
_DISTANCE = 4  # times the scene's radius
_OVERLAP = 0.7  # standard deviations per spacing: enough to close the shell
_OPACITY = 0.9
_MAX_WIDTH = 0.2  # radians
_MIN_GAP = 0.05  # radians to the nearest point
_MARGIN = 0.4  # radians. A closed shell scores the same, and would hide the model from outside
_BLEND = 20  # per unit of cosine: the margin takes the colours within about 0.3 radians


def backdrop(
    points: Tensor, viewmats: Tensor, Ks: Tensor, images: Iterable[Tensor], room: int = _DIRECTIONS
) -> Seeds:
    """Up to 1,000 Gaussians on a far sphere, where some photo has no sparse point nearby.

    Without them, training paints the sky by stretching Gaussians of the roofs, which then hang
    in front of other views. They reach 0.4 radians further, in the nearest colours, because a new
    view looks past the edges of the photos and would find black there. That margin narrows to fit
    `room` Gaussians. If the rest does not fit either, there are none: holes would defeat it.

    `viewmats` and `Ks` are as for `gsplat.rasterization`. Each image is H x W x 3 in 0..1; a
    fourth channel below 1 marks pixels to leave out.
    """
    points = sampled_points(points)
    check_cameras(viewmats, Ks)
    positions = viewmats.inverse()[:, :3, 3]
    centre = positions.median(dim=0).values
    # Quantiles, because SfM leaves stray points and cameras far away.
    radius = _DISTANCE * max(
        float((cloud - centre).norm(dim=1).quantile(0.95)) for cloud in (points, positions)
    )
    directions = _even_directions(_DIRECTIONS).to(points)
    shell = centre + radius * directions
    sums = shell.new_zeros(len(shell), 4)
    left_out = shell.new_zeros(len(shell), dtype=torch.bool)
    for view, image in enumerate(checked_images(images, viewmats)):
        seen, pixels, _ = in_image(shell, viewmats[view], Ks[view], image)
        colors = image[pixels[:, 1].long(), pixels[:, 0].long()]
        cosines = normalize(shell[seen] - positions[view]) @ normalize(points - positions[view]).T
        shown = (colors[:, 3:] >= 1).all(dim=1)
        bare = shown & (cosines.amax(dim=1) < math.cos(_MIN_GAP))
        left_out[seen[~shown]] = True
        sums[seen[bare]] += pad(colors[bare, :3], (0, 1), value=1.0)
    kept, colors = sums[:, 3] > 0, sums[:, :3] / sums[:, 3:].clamp_min(1)
    spare = room - int(kept.sum())
    if spare < 0:
        kept.fill_(False)
    elif kept.any():
        cosines = directions @ directions[kept].T
        closest = cosines.amax(dim=1).masked_fill(kept | left_out, -1).topk(min(spare, len(kept)))
        margin = closest.indices[closest.values > math.cos(_MARGIN)]
        colors[margin] = (_BLEND * cosines[margin]).softmax(dim=1) @ colors[kept]
        kept[margin] = True
    size = _OVERLAP * radius * math.sqrt(4 * math.pi / _DIRECTIONS)
    ones = shell.new_ones(int(kept.sum()))
    return Seeds(shell[kept], colors[kept], size * ones, _OPACITY * ones)


@torch.no_grad()
def limit_backdrop(offsets: Tensor, log_scales: Tensor, extent: float) -> None:
    """After each optimizer step: keep distant Gaussians narrow, in place.

    A plain sky lets them grow until they reach around the cameras. Rasterizers then smear one
    over every view whose image plane passes near its centre. `offsets` are the positions from
    the cameras' centre, and `extent` is the cameras' radius.
    """
    distances = offsets.norm(dim=1, keepdim=True)
    limits = (_MAX_WIDTH * distances).log().masked_fill_(~(distances > 2 * extent), math.inf)
    log_scales.clamp_(max=limits)


def _even_directions(count: int) -> Tensor:
    """A Fibonacci spiral over the unit sphere."""
    index = torch.arange(count) + 0.5
    height, turn = 1 - 2 * index / count, index * math.pi * (3 - math.sqrt(5))
    ring = (1 - height.square()).sqrt()
    return torch.stack([ring * turn.cos(), ring * turn.sin(), height], dim=1)
