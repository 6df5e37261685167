import pytest
import torch

from gradsurgery_integrations.raster import pixel_counts
from gradsurgery_integrations.training.backbones import parts
from gradsurgery_integrations.training.backbones.camera import Camera
from gradsurgery_integrations.training.backbones.pixel import PixelStrategy
from gradsurgery_integrations.training.recipes.schedule import Schedule

STRATEGY = PixelStrategy(Schedule(100, 1), max_gaussians=100)


def view_of(means, device):
    intrinsics = torch.tensor([[[32.0, 0, 16], [0, 32, 16], [0, 0, 1]]], device=device)
    origin = torch.zeros(3, device=device)
    camera = Camera(torch.eye(4, device=device)[None], intrinsics, origin, 32, 32, 0.01)
    means = torch.tensor(means, device=device, requires_grad=True)
    ones = means.new_ones(len(means), 4)
    gaussians = means, ones, 0.05 * ones[:, :3], 0.5 * ones[:, 0], ones[:, :3].contiguous()
    rendering = parts.rasterize(camera, *gaussians, antialiased=False)
    rendering.info["means2d"].retain_grad()
    (rendering.rgb * torch.arange(32, device=device)[:, None]).mean().backward()
    return rendering.info


def test_views_count_by_the_pixels_a_gaussian_covers(device):
    state = {}
    views = [view_of([position], device) for position in ([0, 0, 0.5], [0.6, 0, 1.0])]
    for info in views:
        STRATEGY.add_view(state, info)
    norms = [parts.screen_gradients(info).item() for info in views]
    pixels = [pixel_counts(info).item() for info in views]
    assert pixels[0] > 10 * pixels[1] > 0
    expected = (norms[0] * pixels[0] + norms[1] * pixels[1]) / sum(pixels)
    assert (state["grad2d"] / state["count"]).item() == pytest.approx(expected)


def test_gradients_near_the_camera_are_damped_and_culled_ones_are_zero(device):
    info = view_of([[0, 0, 0.185], [0, 0, 2.0], [0, 0, -1.0]], device)
    info["depths"] = info["depths"].detach().clone()
    info["depths"][0, 2] = torch.nan  # as gsplat may leave it
    sums, pixels = STRATEGY.view_statistics(info)
    undamped = parts.screen_gradients(info) * pixels
    assert (sums / undamped)[:2].tolist() == pytest.approx([0.25, 1])
    assert sums[2] == pixels[2] == 0
