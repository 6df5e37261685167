"""A route through a capture that keeps to where its cameras were, from far to near."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist

from gradsurgery_integrations.cameras.geometry.arrays import Floats, Ints, sample_indices
from gradsurgery_integrations.runs.surroundings import Surroundings
from gradsurgery_integrations.scenes import View

_CAMERAS_PER_REGIME = 1000
_STRAY_HOP = 4.0  # times the usual distance to the next camera


def find_route(place: Surroundings, motion: float) -> list[View]:
    """Views to fly through, each with its depth, which move the picture by about `motion`.

    Motion is in radians: turning, and moving as a share of the distance to what is seen.
    """
    capture = place.capture
    regimes = [
        np.array(views)[sample_indices(len(views), _CAMERAS_PER_REGIME)]
        for views in capture.by_regime(capture.train).values()
    ]
    share = motion / (2 * len(regimes) - 1)  # the passages between regimes take their part
    legs = [_leg(place, regimes[0], _central(place, regimes[0]), share)]
    for cameras in regimes[1:]:
        # Planned from the ground up, so that each leg ends where the next one starts.
        exit_ = int(_motions(place, cameras, legs[0][:1])[:, 0].argmin())
        legs.insert(0, _leg(place, cameras, exit_, share, backwards=True)[::-1])
    views = [[_with_depth(place, index) for index in leg] for leg in legs]
    route = list(views[0])
    for before, after in pairwise(views):
        route += [*_approach(before[-1], after[0], place.up), *after]
    return route


def _with_depth(place: Surroundings, index: int) -> View:
    return replace(place.capture.scene.views[index], depth=float(place.depths[index]))


def _motions(place: Surroundings, first: Ints, second: Ints) -> Floats:
    """How much the picture moves from each of some cameras to each of others."""
    poses, others = place.poses[first], place.poses[second]
    depths = np.sqrt(np.outer(place.depths[first], place.depths[second]))
    traces = np.einsum("aij,bij->ab", poses[:, :3, :3], others[:, :3, :3])
    turns = np.arccos(((traces - 1) / 2).clip(-1, 1))
    return np.asarray(np.hypot(cdist(poses[:, :3, 3], others[:, :3, 3]) / depths, turns))


def _central(place: Surroundings, cameras: Ints) -> int:
    """The camera with the most others like it: the model is best there."""
    return int(np.exp(-_motions(place, cameras, cameras)).sum(axis=1).argmax())


def _leg(
    place: Surroundings, cameras: Ints, start: int, motion: float, backwards: bool = False
) -> Ints:
    """From `cameras[start]`, the path that travels farthest within `motion`, best facing ahead."""
    if len(cameras) == 1:
        return cameras
    hops = _motions(place, cameras, cameras)
    # Squared, so that many short hops along the cameras' track beat one cut across unseen ground.
    costs, previous = dijkstra(hops**2 + 1e-6, indices=start, return_predecessors=True)
    spent, longest = np.zeros(len(cameras)), np.zeros(len(cameras))
    for camera in np.argsort(costs)[1:]:
        hop = hops[previous[camera], camera]
        spent[camera] = spent[previous[camera]] + hop
        longest[camera] = max(longest[previous[camera]], hop)
    shortest = np.sort(hops, axis=1)[:, 1]
    within = spent <= max(motion, shortest[start])
    within &= longest <= max(_STRAY_HOP * np.median(shortest), shortest[start], motion / 4)
    positions, sights = place.poses[cameras, :3, 3], place.poses[cameras, :3, 2]
    offsets = (positions - positions[start]) / place.depths[cameras[start]]
    ahead = (offsets * (sights + sights[start])).sum(axis=1) / (-2 if backwards else 2)
    travel = np.linalg.norm(offsets, axis=1) + 0.8 * ahead
    path = [int(np.where(within, travel + 0.01 * spent, -1).argmax())]
    while path[-1] != start:
        path.append(int(previous[path[-1]]))
    return cameras[path[::-1]]


def _approach(above: View, below: View, up: Floats) -> list[View]:
    """A view straight over the place to land on, as a slanting descent would pass through roofs."""
    offset = above.camera_to_world[:3, 3] - below.camera_to_world[:3, 3]
    height = float(offset @ up)
    if height < 0.3 * np.linalg.norm(offset):
        return []
    pose = above.camera_to_world.copy()
    pose[:3, 3] = below.camera_to_world[:3, 3] + 0.5 * height * up
    depth = (above.depth or 0) / 2 + (below.depth or 0) / 2
    return [replace(above, camera_to_world=pose, depth=depth)]
