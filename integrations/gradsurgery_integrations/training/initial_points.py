"""Where the Gaussians start."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.photos import over

_ENOUGH_POINTS = 100
_GUESSED_POINTS = 100_000
_GUESS_FROM_VIEWS = 64


def initial_points(capture: Capture, cap: int) -> tuple[Tensor, Tensor]:
    """The scene's points and colours in the training frame: a sample of them above the cap."""
    scene, device = capture.scene, capture.device
    points = torch.tensor(capture.frame.from_world(scene.points.astype(float))).float().to(device)
    colors = torch.tensor(scene.colors).float().to(device)
    if len(points) < _ENOUGH_POINTS:
        guessed_points, guessed_colors = _along_rays(capture, min(cap // 2, _GUESSED_POINTS))
        points, colors = torch.cat([points, guessed_points]), torch.cat([colors, guessed_colors])
    if len(points) > cap:
        kept = torch.randperm(len(points))[:cap].sort().values
        points, colors = points[kept], colors[kept]
    return points, colors


def _along_rays(capture: Capture, count: int) -> tuple[Tensor, Tensor]:
    """Random pixels pushed out to random depths: unlike a random box, some camera sees each."""
    views = torch.randperm(len(capture.train))[: min(count, _GUESS_FROM_VIEWS)].tolist()
    points, colors = [], []
    for index in (capture.train[view] for view in views):
        camera, photo = capture.cameras[index], capture.photos[index]
        weights = torch.ones_like(photo.rgb[..., 0])
        for coverage in (photo.alpha, photo.mask):
            weights = weights if coverage is None else weights * coverage
        cumulative = (weights.flatten().double() + 1e-9).cumsum(0)
        draws = torch.rand(count // len(views), device=capture.device).double() * cumulative[-1]
        pixels = torch.searchsorted(cumulative, draws)
        centres = torch.stack([pixels % camera.width, pixels // camera.width], dim=1) + 0.5
        rays = pad(centres, (0, 1), value=1.0) @ camera.intrinsics[0].inverse().T
        depths = 0.2 + 1.6 * torch.rand(len(rays), 1, device=capture.device)
        points.append(camera.position + (rays * depths) @ camera.world_to_camera[0, :3, :3])
        colors.append(over(photo, capture.background).reshape(-1, 3)[pixels])
    return torch.cat(points), torch.cat(colors)
