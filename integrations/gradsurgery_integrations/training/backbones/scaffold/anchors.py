"""The anchors, which start and grow at the centres of voxels."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from gradsurgery_integrations.training.backbones import parts
from gradsurgery_integrations.training.backbones.scaffold import decoding
from gradsurgery_integrations.training.backbones.scaffold.decoding import GAUSSIANS_PER_ANCHOR

_KEY_BITS = 21
_GROW_GRADIENT = 2e-4
# Voxel size, factor on the gradient threshold, and the share of candidates that is kept.
_LEVELS = ((16, 1, 0.5), (4, 2, 0.75), (1, 4, 0.875))


def new_anchors(centres: Tensor, sizes: Tensor, features: Tensor) -> dict[str, Tensor]:
    """Every tensor that has one row per anchor."""
    scales = sizes.log()[:, None].repeat(1, 3)
    return {
        "anchors": centres,
        "features": features,
        "offsets": centres.new_zeros(len(centres), GAUSSIANS_PER_ANCHOR, 3),
        "offset_scales": scales,
        "scales": scales.clone(),
    }


def initial_anchors(points: Tensor, limit: int) -> tuple[dict[str, Tensor], float]:
    """At most `limit` anchors, in the voxels that hold points, and the size of those voxels."""
    points = points[torch.randperm(len(points))[: max(limit, 4)]]
    # The middle level of growth is then as fine as the points.
    voxel = float(parts.neighbour_distances(points).median()) / _LEVELS[1][0]
    keys, voxel_of = _voxel_keys(points, voxel).unique(return_inverse=True)
    centres = _voxel_centres(points[_first_members(voxel_of, len(keys))], voxel)
    sizes = parts.neighbour_distances(centres).nan_to_num(voxel)  # a lone anchor has no neighbour
    features = centres.new_zeros(len(centres), decoding.FEATURES)
    rows = new_anchors(centres, sizes, features)
    return {name: value[:limit] for name, value in rows.items()}, voxel


def grown_anchors(
    params: Mapping[str, Tensor], gradients: Tensor, voxel: float, room: int
) -> dict[str, Tensor]:
    """Up to `room` new anchors, in empty voxels whose Gaussians have a large mean gradient.

    `gradients` has a value for each Gaussian, and 0 for those that are to be left out. A new
    anchor takes the feature of the anchor whose Gaussian has the voxel's largest gradient.
    """
    order = gradients.argsort(descending=True, stable=True)[: int(gradients.count_nonzero())]
    means, gradients = decoding.positions(params)[order], gradients[order]
    anchors, found = params["anchors"], []
    for multiple, strictness, share in _LEVELS:
        size = voxel * multiple
        keys, voxel_of = _voxel_keys(means, size).unique(return_inverse=True)
        scores = gradients.new_zeros(len(keys)).index_add_(0, voxel_of, gradients)
        scores /= voxel_of.bincount()
        grows = (scores > _GROW_GRADIENT * strictness) & (torch.rand_like(scores) < share)
        grows &= ~torch.isin(keys, _voxel_keys(anchors, size))
        leaders = _first_members(voxel_of, len(keys))[grows]
        anchors = torch.cat([anchors, _voxel_centres(means[leaders], size)])
        found.append((order[leaders], scores[grows], scores.new_full((len(leaders),), size)))
    sources, scores, sizes = map(torch.cat, zip(*found, strict=True))
    kept = parts.strongest(scores, room)
    features = params["features"][sources[kept] // GAUSSIANS_PER_ANCHOR]
    return new_anchors(anchors[len(params["anchors"]) :][kept], sizes[kept], features)


def _voxel_centres(points: Tensor, size: float) -> Tensor:
    return (points / size).round() * size


def _voxel_keys(points: Tensor, size: float) -> Tensor:
    """One integer for each point's voxel. They repeat only every two million voxels of an axis."""
    x, y, z = ((points / size).round().long() % 2**_KEY_BITS).unbind(1)
    keys: Tensor = (x << 2 * _KEY_BITS) | (y << _KEY_BITS) | z
    return keys


def _first_members(group_of: Tensor, groups: int) -> Tensor:
    members = torch.arange(len(group_of), device=group_of.device)
    return members.new_zeros(groups).scatter_reduce_(
        0, group_of, members, "amin", include_self=False
    )
