import pytest
import torch
from gsplat import DefaultStrategy

from gradsurgery_integrations.raster import pixel_counts, rasterization
from tests.integrations.raster.reference import (
    PARAMETERS,
    dense_rasterization,
    differentiate,
    random_scene,
    relative_errors,
    unpacked,
)


def assert_matches_dense(scene, tolerance=5e-4, packed=False, **options):
    """The tolerance allows for the odd pixel that rounding puts across the 1/255 threshold."""
    results, info = differentiate(rasterization, scene, packed=packed, absgrad=True, **options)
    expected, dense = differentiate(dense_rasterization, scene, torch.float64, **options)
    errors = relative_errors(results, expected)
    assert all(error < tolerance for error in errors.values()), errors
    assert (pixel_counts(info) - dense["pixel_counts"]).abs().sum() <= 3
    assert torch.equal(unpacked(info, info["radii"]), dense["radii"])
    seen = dense["radii"][..., 0] > 0
    for key in ("means2d", "depths", "conics", "opacities"):
        ours = unpacked(info, info[key].detach())
        torch.testing.assert_close(ours[seen], dense[key][seen].float(), rtol=1e-3, atol=1e-4)
        assert not ours[~seen].any()


def assert_identical(results, expected):
    assert [name for name in expected if not torch.equal(results[name], expected[name])] == []


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("mode", ["classic", "antialiased"])
@pytest.mark.parametrize("sh_degree", [None, 0, 1, 2, 3])
def test_matches_the_dense_reference(sh_degree, mode, packed):
    assert_matches_dense(random_scene(sh_degree=sh_degree), packed=packed, rasterize_mode=mode)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (3, 70), (32, 32), (33, 31), (97, 5)])
def test_any_image_size(width, height):
    assert_matches_dense(random_scene(width=width, height=height, size=0.3, seed=1))


@pytest.mark.parametrize("count", [1, 15, 16, 17, 1024, 2100])
def test_any_number_of_gaussians(count):
    scene = random_scene(count, cameras=1, width=36, height=20, seed=2)
    scene["means"][-1], scene["opacities"][-1] = 0, 0.6
    assert_matches_dense(scene)


@pytest.mark.parametrize(
    "options",
    [
        {"near_plane": 2.5, "far_plane": 4.0},
        {"radius_clip": 5.0},
        {"eps2d": 0.05},
        {"eps2d": 1.5, "rasterize_mode": "antialiased"},
    ],
)
def test_projection_options(options):
    assert_matches_dense(random_scene(seed=3), **options)


def test_opaque_layers_end_pixels_early():
    scene = random_scene(400, size=0.8, seed=4)
    scene["opacities"][::2] = 1.0
    assert rasterization(**scene)[1].min() > 0.9
    assert_matches_dense(scene)


def test_gaussians_far_larger_than_the_image():
    scene = random_scene(seed=5)
    scene["scales"][:6] = torch.tensor([300.0, 200.0, 100.0])
    scene["opacities"][:6] = 0.2
    assert_matches_dense(scene)


def test_a_radius_beyond_int32_still_covers_the_image():
    scene = random_scene(1, cameras=1)
    scene["means"][:], scene["scales"][:], scene["opacities"][:] = 0, 1e8, 0.5
    results, info = differentiate(rasterization, scene)
    torch.testing.assert_close(results["alphas"], torch.full_like(results["alphas"], 0.5))
    assert (info["radii"] > 10**9).all()
    assert all(value.isfinite().all() for value in results.values())


def test_colors_per_camera():
    scene = random_scene(sh_degree=None)
    scene["colors"] = torch.stack([scene["colors"], 1 - scene["colors"]])
    assert_matches_dense(scene)


@pytest.mark.parametrize(
    ("sh_degree", "bases"), [(0, 1), (0, 2), (0, 16), (1, 4), (2, 16), (3, 16), (3, 25)]
)
def test_split_harmonics_equal_joined_ones(sh_degree, bases):
    scene = random_scene(1100, sh_degree=sh_degree)
    scene["colors"] = scene["colors"].repeat(1, 2, 1)[:, :bases]

    def split(colors, **arguments):
        return rasterization(colors=(colors[:, :1], colors[:, 1:]), **arguments)

    results = differentiate(split, scene)[0]
    assert_identical(results, differentiate(rasterization, scene)[0])
    assert not results["d_colors"][:, (sh_degree + 1) ** 2 :].any()


@pytest.mark.parametrize("mode", ["classic", "antialiased"])
@pytest.mark.parametrize("name", [*PARAMETERS, "backgrounds"])
def test_finite_differences(name, mode):
    # Wide, translucent Gaussians, so that no pixel is near a threshold's jump.
    scene = random_scene(4, cameras=1, width=12, height=10)
    scene["means"] *= 0.3
    scene["scales"] = 1.5 + 3 * scene["scales"]
    scene["opacities"] = 0.3 + 0.4 * scene["opacities"]
    scene["colors"] *= 0.3
    scene |= {"rasterize_mode": mode, "eps2d": 8.0}

    def render(value):
        return torch.cat(rasterization(**scene | {name: value})[:2], -1)

    expected = torch.autograd.functional.jacobian(render, scene[name]).flatten(4)
    steps = 4e-3 * torch.eye(scene[name].numel()).view(-1, *scene[name].shape)
    slopes = [(render(scene[name] + step) - render(scene[name] - step)) / 8e-3 for step in steps]
    assert (torch.stack(slopes, -1) - expected).norm() < 5e-3 * expected.norm()


def test_info_is_differentiable():
    scene = random_scene()
    gradients = []
    for render in (rasterization, dense_rasterization):
        means = scene["means"].clone().requires_grad_()
        options = {"packed": False} if render is rasterization else {}
        info = render(**scene | {"means": means}, rasterize_mode="antialiased", **options)[2]
        seen = info["radii"][..., 0] > 0
        loss = sum(info[key][seen].sum() for key in ("means2d", "depths", "conics", "opacities"))
        gradients += torch.autograd.grad(loss, means)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("sh_degree", [None, 3])
@pytest.mark.parametrize("count", [0, 40])
def test_nothing_to_draw_gives_the_background(count, sh_degree, packed):
    scene = random_scene(count, sh_degree=sh_degree)
    results, info = differentiate(rasterization, scene, near_plane=99, packed=packed, absgrad=True)
    assert (results["images"] == scene["backgrounds"][:, None, None]).all()
    assert not any(results[f"d_{name}"].any() for name in PARAMETERS)
    assert torch.equal(pixel_counts(info), torch.zeros(2, count))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("name", ["means", "quats", "scales", "opacities"])
def test_non_finite_geometry_is_culled(name, value):
    broken, hidden = random_scene(), random_scene()
    broken[name].view(150, -1)[::7, 0] = value
    hidden["opacities"][::7] = 0
    assert_identical(*(differentiate(rasterization, scene)[0] for scene in (broken, hidden)))


@pytest.mark.parametrize("mode", ["classic", "antialiased"])
def test_degenerate_gaussians_have_finite_gradients(mode):
    scene = random_scene()
    scene["quats"][:10], scene["scales"][10:20], scene["scales"][20:30, :2] = 0, 0, 0
    scene["scales"][30:40], scene["scales"][40:50, 0], scene["scales"][50:60] = 1e-25, 1e6, 1e25
    results, _ = differentiate(rasterization, scene, rasterize_mode=mode)
    assert [name for name, value in results.items() if not value.isfinite().all()] == []


def test_a_nan_color_shows_in_exactly_its_own_pixels():
    scene = random_scene(cameras=1)
    counts = pixel_counts(rasterization(**scene)[2])[0]
    scene["colors"][counts.argmax()] = torch.nan
    assert rasterization(**scene)[0][..., 0].isnan().sum() == counts.max()


def test_strided_inputs_give_the_same_result():
    scene = random_scene()
    strided = {
        name: torch.stack([value, value], -1)[..., 0]
        for name, value in scene.items()
        if torch.is_tensor(value)
    }
    assert torch.equal(rasterization(**scene | strided)[0], rasterization(**scene)[0])


def test_graphs_do_not_share_state():
    scene = random_scene()
    means = scene["means"].requires_grad_()
    first = rasterization(**scene)[0].sum()
    (before,) = torch.autograd.grad(first, means, retain_graph=True)
    rasterization(**scene | {"eps2d": 2.0})[0].clamp_(0, 0.5).sum().backward()
    assert torch.equal(torch.autograd.grad(first, means)[0], before)


@pytest.mark.parametrize("absgrad", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_gsplats_default_strategy_densifies(packed, absgrad):
    scene = random_scene()
    params = torch.nn.ParameterDict({name: scene.pop(name) for name in PARAMETERS})
    optimizers = {name: torch.optim.Adam([value]) for name, value in params.items()}
    strategy = DefaultStrategy(
        refine_start_iter=0, refine_every=1, grow_grad2d=1e-9, absgrad=absgrad
    )
    state = strategy.initialize_state()
    images, _, info = rasterization(**params, **scene, packed=packed, absgrad=absgrad)
    strategy.step_pre_backward(params, optimizers, state, 1, info)
    images.square().sum().backward()
    strategy.step_post_backward(params, optimizers, state, 1, info, packed=packed)
    assert len(params["means"]) == 150 + pixel_counts(info).any(0).sum()
