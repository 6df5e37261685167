"""The CPU kernels beside gsplat's CUDA ones. Run with `-s` to see the errors."""

import pytest
import torch

from gradsurgery_integrations.raster import pixel_counts, rasterization
from tests.integrations.raster.reference import (
    differentiate,
    random_scene,
    relative_errors,
    unpacked,
)

pytestmark = pytest.mark.gpu

SCENES = {
    "rgb": {"sh_degree": None},
    "harmonics": {"sh_degree": 3},
    "many": {"count": 20_000, "cameras": 1, "width": 160, "height": 112, "size": 0.02},
    "opaque": {"count": 600, "size": 0.6, "sh_degree": 1},
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("mode", ["classic", "antialiased"])
@pytest.mark.parametrize("name", SCENES)
def test_images_and_gradients_agree(name, mode, packed):
    scene = random_scene(**SCENES[name])
    options = {"packed": packed, "rasterize_mode": mode, "absgrad": True, "near_plane": 0.3}
    results, info = differentiate(rasterization, scene, **options)
    expected, theirs = differentiate(rasterization, scene, "cuda", **options)
    errors = relative_errors(results, expected)
    radii = unpacked(theirs, theirs["radii"]).cpu()
    errors["radii"] = float((unpacked(info, info["radii"]) != radii).float().mean())
    print(name, mode, packed, {key: f"{error:.1e}" for key, error in errors.items()})
    # Each pixel that rounding puts across a threshold moves by up to 1/255.
    assert max(errors["images"], errors["alphas"]) < 2e-4
    assert all(error < 5e-3 for error in errors.values())


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", SCENES)
def test_pixel_counts_agree(name, packed):
    scene = random_scene(**SCENES[name])
    options = {"packed": packed, "near_plane": 0.3}
    counts, on_cuda = (
        pixel_counts(differentiate(rasterization, scene, to, **options)[1])
        for to in ("cpu", "cuda")
    )
    error = float((on_cuda.cpu() - counts).abs().sum() / counts.sum())
    print(name, packed, f"pixel counts {error:.1e}")
    assert on_cuda.is_cuda
    assert error < 1e-3


def test_split_harmonics_equal_joined_ones():
    scene = {
        key: value.cuda() if torch.is_tensor(value) else value
        for key, value in random_scene().items()
    }
    split = scene | {"colors": scene["colors"].split([1, 15], 1)}
    assert torch.equal(rasterization(**split)[0], rasterization(**scene)[0])
