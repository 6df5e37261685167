"""A camera faces a wall at depth 5, which has points in the lower half of the photo only."""

import pytest
import torch
from scipy.spatial.transform import Rotation

from gradsurgery_integrations.splatting import backdrop, fill_gaps, limit_backdrop

BLUE = torch.tensor([0.2, 0.4, 0.9])
both = pytest.mark.parametrize("seed_with", [backdrop, fill_gaps])


def wall(size=100, top=0.0, views=1):
    points = torch.cartesian_prod(
        torch.arange(-3, 3, 0.05), torch.arange(top, 3, 0.05), torch.tensor([5.0])
    )
    intrinsics = torch.tensor([[size, 0, size / 2], [0, size, size / 2], [0, 0, 1]])
    image = torch.zeros(size, size, 3)
    image[: size // 2] = BLUE
    return points, torch.eye(4).repeat(views, 1, 1), intrinsics.repeat(views, 1, 1), [image] * views


@pytest.mark.parametrize(("seed_with", "lowest"), [(backdrop, 0.6), (fill_gaps, 0)])
def test_seeds_cover_the_bare_half_in_its_colour(seed_with, lowest, device):
    *geometry, images = wall()
    seeds = seed_with(*(tensor.to(device) for tensor in geometry), iter(images))
    slopes = (seeds.points[:, :2] / seeds.points[:, 2:]).cpu()
    assert slopes[:, 1].max() < lowest
    probes = torch.cartesian_prod(torch.linspace(-0.4, 0.4, 9), torch.linspace(-0.4, -0.15, 5))
    reach = (seeds.sizes / seeds.points[:, 2]).cpu()
    assert (torch.cdist(probes, slopes) / reach).amin(dim=1).max() < 1.5
    torch.testing.assert_close(seeds.colors.cpu(), BLUE.expand(len(slopes), 3))


def test_the_backdrop_goes_on_past_the_photo_in_the_colour_of_its_edge():
    *geometry, (image,) = wall()
    red = torch.tensor([0.9, 0.1, 0.1])
    image[:, 50:] = red
    seeds = backdrop(*geometry, [image])
    turns = torch.atan2(seeds.points[:, 0], seeds.points[:, 2])  # the photo ends at 0.46
    assert 0.75 < turns.max() < 1
    assert -1 < turns.min() < -0.75
    assert (seeds.colors[turns > 0.6] - red).abs().max() < 0.05
    assert (seeds.colors[turns < -0.6] - BLUE).abs().max() < 0.05


def test_the_backdrops_margin_gives_way_first():
    def in_the_sky(seeds):
        x, y = (seeds.points[:, :2] / seeds.points[:, 2:]).T
        return int(((x.abs() < 0.5) & (y > -0.5) & (y < -0.06)).sum())

    whole = backdrop(*wall())
    room = len(whole.points) // 2
    narrow = backdrop(*wall(), room=room)
    assert len(narrow.points) == room
    assert in_the_sky(narrow) == in_the_sky(whole) > 10
    assert len(backdrop(*wall(), room=10).points) == 0


def test_the_backdrop_is_far_behind_and_patches_are_on_the_wall():
    assert backdrop(*wall()).points.norm(dim=1).min() > 20
    assert fill_gaps(*wall()).points[:, 2].unique().tolist() == [5]


def test_only_distant_gaussians_are_kept_narrow(device):
    offsets = torch.tensor([[0.0, 0, 0], [0, 15, 0], [0, 30, 40]], device=device)
    log_scales = torch.tensor([[1.0, 20, 30]] * 3, device=device).log().requires_grad_()
    limit_backdrop(offsets, log_scales, extent=10)
    expected = torch.tensor([[1.0, 20, 30], [1, 20, 30], [1, 10, 10]])
    torch.testing.assert_close(log_scales.exp().cpu(), expected)


@both
def test_a_photo_full_of_points_needs_no_seeds(seed_with):
    assert [len(part) for part in seed_with(*wall(top=-3.0))] == [0] * 4


@both
def test_pixels_that_are_left_out_get_no_seeds(seed_with):
    *geometry, (image,) = wall()
    kept = (torch.arange(100) >= 50).expand(100, 100)
    points = seed_with(*geometry, [torch.dstack([image, kept])]).points
    slopes = points[:, :2] / points[:, 2:]
    assert slopes[slopes.abs().amax(dim=1) < 0.5, 0].min() >= 0


@both
def test_seeds_depend_on_neither_resolution_nor_repeated_views(seed_with):
    expected = seed_with(*wall())
    for scene in (wall(size=400), wall(views=3)):
        torch.testing.assert_close(seed_with(*scene), expected)


def test_patches_follow_the_scenes_pose_and_units():
    points, viewmats, intrinsics, images = wall()
    turn = torch.tensor(Rotation.from_euler("xyz", [1, 2, 3]).as_matrix()).float()
    shift = torch.tensor([10.0, -20, 30])
    moved = viewmats.clone()
    moved[0, :3, :3], moved[0, :3, 3] = turn.T, -shift @ turn
    expected = fill_gaps(points, viewmats, intrinsics, images)
    found = fill_gaps(7 * points @ turn.T + shift, moved, intrinsics, images)
    torch.testing.assert_close(
        found.points, 7 * expected.points @ turn.T + shift, atol=1e-3, rtol=0
    )
    torch.testing.assert_close(found.sizes, 7 * expected.sizes)


def test_textured_patches_and_views_without_points_are_left_alone():
    points, *cameras, images = wall(size=200)
    assert len(fill_gaps(points, *cameras, [torch.rand(200, 200, 3)]).points) == 0
    assert len(fill_gaps(-points, *cameras, images).points) == 0


@both
@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(0, 3), "points must be"),
        (0, torch.full((9, 3), torch.nan), "finite"),
        (1, torch.eye(4), "C x 4 x 4"),
        (3, [torch.zeros(3, 100, 100)], "H x W x 3"),
        (3, [torch.zeros(100, 100, 3, dtype=torch.uint8)], "floats"),
        (3, [], "one image for each"),
        (3, [torch.zeros(100, 100, 3)] * 2, "one image for each"),
    ],
)
def test_bad_input_is_named(seed_with, position, value, message):
    arguments = list(wall())
    arguments[position] = value
    with pytest.raises(ValueError, match=message):
        seed_with(*arguments)
