"""The points that the Gaussians start from."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradsurgery_integrations.scenes import Photo
from gradsurgery_integrations.splatting import Seeds, backdrop, fill_gaps
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.photos import over
from gradsurgery_integrations.training.recipes import Recipe
from gradsurgery_integrations.training.scene_loading import ENOUGH_POINTS

_GUESSED_POINTS = 100_000
_GUESS_FROM_VIEWS = 64
_BACKDROP_FROM_VIEWS = 256


def initial_points(capture: Capture, cap: int) -> tuple[Tensor, Tensor]:
    """The scene's points and colours in the training frame: a sample of them above the cap."""
    points = _scene_points(capture)
    colors = torch.tensor(capture.scene.colors).to(points)
    if len(points) < ENOUGH_POINTS:
        guessed_points, guessed_colors = _along_rays(capture, min(cap // 2, _GUESSED_POINTS))
        points, colors = torch.cat([points, guessed_points]), torch.cat([colors, guessed_colors])
    if len(points) > cap:
        kept = torch.randperm(len(points))[:cap].sort().values
        points, colors = points[kept], colors[kept]
    return points, colors


def extra_seeds(capture: Capture, recipe: Recipe, cap: int) -> tuple[Seeds, ...]:
    """Gaussians for where the scene has no points. They take at most a quarter of the cap."""
    if len(capture.scene.points) < ENOUGH_POINTS:  # guessed points leave no gaps
        return ()
    room, found = cap // 4, []
    if recipe.backdrop:
        shell = backdrop(*_sparse_model(capture, _BACKDROP_FROM_VIEWS), room=room)
        found.append(shell)
        room -= len(shell.points)
    if recipe.fill_gaps:
        patches = fill_gaps(*_sparse_model(capture, _GUESS_FROM_VIEWS))
        found.append(Seeds(*(part[_spread(len(part), room)] for part in patches)))
    return tuple(found)


def _sparse_model(capture: Capture, limit: int) -> tuple[Tensor, Tensor, Tensor, Iterator[Tensor]]:
    """The points, with the cameras and photos of at most `limit` training views."""
    views = [capture.train[view] for view in _spread(len(capture.train), limit)]
    photos = (capture.photos[index] for index in views)
    return (
        _scene_points(capture),
        torch.cat([capture.cameras[index].world_to_camera for index in views]),
        torch.cat([capture.cameras[index].intrinsics for index in views]),
        (torch.dstack([photo.rgb, _coverage(photo)]) for photo in photos),
    )


def _spread(count: int, limit: int) -> list[int]:
    """At most `limit` indices below `count`, evenly spaced."""
    kept = min(count, limit)
    return [index * count // kept for index in range(kept)]


def _scene_points(capture: Capture) -> Tensor:
    points = capture.frame.from_world(capture.scene.points.astype(float))
    return torch.tensor(points).float().to(capture.device)


def _coverage(photo: Photo) -> Tensor:
    """How far each pixel is opaque and unmasked."""
    weights = torch.ones_like(photo.rgb[..., 0])
    for coverage in (photo.alpha, photo.mask):
        weights = weights if coverage is None else weights * coverage
    return weights


def _along_rays(capture: Capture, count: int) -> tuple[Tensor, Tensor]:
    """Random pixels pushed out to random depths: unlike a random box, some camera sees each."""
    views = torch.randperm(len(capture.train))[: min(count, _GUESS_FROM_VIEWS)].tolist()
    points, colors = [], []
    for index in (capture.train[view] for view in views):
        camera, photo = capture.cameras[index], capture.photos[index]
        cumulative = (_coverage(photo).flatten().double() + 1e-9).cumsum(0)
        draws = torch.rand(count // len(views), device=capture.device).double() * cumulative[-1]
        pixels = torch.searchsorted(cumulative, draws)
        centres = torch.stack([pixels % camera.width, pixels // camera.width], dim=1) + 0.5
        rays = pad(centres, (0, 1), value=1.0) @ camera.intrinsics[0].inverse().T
        depths = 0.2 + 1.6 * torch.rand(len(rays), 1, device=capture.device)
        points.append(camera.position + (rays * depths) @ camera.world_to_camera[0, :3, :3])
        colors.append(over(photo, capture.background).reshape(-1, 3)[pixels])
    return torch.cat(points), torch.cat(colors)
