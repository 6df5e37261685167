"""Round Gaussians on a floor, seen from two heights, with a renderer that needs only torch."""

from types import SimpleNamespace

import torch

WIDTH, HEIGHT, FOCAL = 12, 10, 10.0


def make_scene(points=120, views=8):
    """Points and their colours, and cameras with photos: `views` of each regime."""
    generator = torch.Generator().manual_seed(0)
    means = (torch.rand(points, 3, generator=generator) - 0.5) * torch.tensor([8.0, 8.0, 0.3])
    colors = 0.5 + 0.4 * (means[:, [0, 1, 0]] + torch.arange(3)).sin()
    sizes, opacities = torch.full((points, 1), -0.7), torch.full((points, 1), 2.0)
    cameras = []
    for uid in range(2 * views):
        label, height = ("street", 2.0) if uid < views else ("aerial", 9.0)
        pose = torch.diag(torch.tensor([1.0, -1, -1, 1]))  # looking down
        pose[:3, 3] = (torch.rand(3, generator=generator) - 0.5) * torch.tensor([4.0, 4.0, 0.2])
        pose[2, 3] += height
        camera = SimpleNamespace(uid=uid, label=label, world_view_transform=pose.inverse().T)
        camera.photo = splat(camera, means, sizes, opacities, colors)["image"]
        cameras.append(camera)
    return SimpleNamespace(points=means, colors=colors, cameras=cameras)


def splat(camera, means, sizes, opacities, colors):
    """One view, with what trainers densify by. Sizes are logarithms and opacities logits."""
    local = means @ camera.world_view_transform[:3, :3] + camera.world_view_transform[3, :3]
    depths, half = local[:, 2:].clamp_min(0.1), torch.tensor([WIDTH, HEIGHT]) / 2
    screen, widths = (FOCAL * local[:, :2] / depths + half)[None], FOCAL * sizes.exp() / depths
    if screen.requires_grad:
        screen.retain_grad()
    seen = ((screen[0] - half).abs() < half + 2 * widths).all(dim=1, keepdim=True)
    pixels = torch.cartesian_prod(torch.arange(HEIGHT), torch.arange(WIDTH)).flip(1) + 0.5
    squares = (screen[0, :, None] - pixels).square().sum(dim=2) / widths.square()
    alphas = 0.99 * seen * opacities.sigmoid() * (-squares.clamp_max(30) / 2).exp()
    order = depths[:, 0].argsort()
    clear = (1 - alphas[order]).log()
    weights = alphas[order] * (clear.cumsum(dim=0) - clear).exp()
    return {
        "image": (weights.T @ colors[order]).view(HEIGHT, WIDTH, 3),
        "screen": screen,
        "radii": (seen * 2 * widths.detach()).ceil()[:, 0],
        "pixels": (alphas > 1 / 255).sum(dim=1).float(),
    }
