"""The stand-in against the repos' conventions, worked out by hand for one or two Gaussians."""

import gc
import math
import subprocess
import sys
import weakref

import pytest
import torch

from gradsurgery_integrations.stand_in import extensions
from gradsurgery_integrations.stand_in.rasterizer import GaussianRasterizer
from gradsurgery_integrations.stand_in.settings import GaussianRasterizationSettings

WIDTH, HEIGHT, FOCAL, DEPTH, SIZE, OPACITY = 32, 24, 40.0, 4.0, 0.2, 0.5
VARIANCE = (FOCAL * SIZE / DEPTH) ** 2
WEIGHTS = torch.linspace(0, 1, WIDTH) + torch.linspace(0, 3, HEIGHT)[:, None]


def rasterizer(**fork):
    """A camera at (1, 0, 0) that looks along z."""
    view, projection = torch.eye(4), torch.zeros(4, 4)
    view[0, 3] = -1
    projection[0, 0], projection[1, 1] = 2 * FOCAL / WIDTH, 2 * FOCAL / HEIGHT
    projection[2, 2], projection[2, 3], projection[3, 2] = 1, -0.01, 1
    settings = GaussianRasterizationSettings(
        image_height=HEIGHT, image_width=WIDTH, tanfovx=0.4, tanfovy=0.3, **fork,
        bg=torch.tensor([0.0, 0, 1]), scale_modifier=2.0, viewmatrix=view.T,
        projmatrix=(projection @ view).T, sh_degree=0, campos=-view[:3, 3], prefiltered=False,
    )  # fmt: skip
    return GaussianRasterizer(settings)


def gaussians():
    """A red one straight ahead, and one inside the near plane."""
    return {
        "means3D": torch.tensor([[1, 0, DEPTH], [1, 0, 0.15]], requires_grad=True),
        "means2D": torch.zeros(2, 3, requires_grad=True),
        "opacities": torch.full((2, 1), OPACITY),
        "colors_precomp": torch.tensor([[1.0, 0, 0]] * 2),
        "scales": torch.full((2, 3), SIZE / 2),
        "rotations": torch.tensor([[1.0, 0, 0, 0]] * 2),
    }


def alphas(blur=0.3, compensated=False):
    x, y = (torch.arange(side) - (side - 1) / 2 for side in (WIDTH, HEIGHT))
    peak = OPACITY * (VARIANCE / (VARIANCE + blur) if compensated else 1)
    alpha = peak * torch.exp(-(x**2 + y[:, None] ** 2) / (2 * (VARIANCE + blur)))
    return alpha * (alpha >= 1 / 255)


def pull(**fork):
    given = gaussians()
    (rasterizer(**fork)(**given)[0][0] * WEIGHTS).sum().backward()
    return given["means2D"].grad, given["means3D"].grad


@pytest.mark.parametrize(
    ("fork", "outputs", "alpha"),
    [
        ({}, 2, alphas()),
        ({"antialiasing": False}, 3, alphas()),
        ({"antialiasing": True}, 3, alphas(compensated=True)),
        ({"kernel_size": 0.1, "subpixel_offset": torch.zeros(1)}, 2, alphas(0.1, True)),
        ({"depth_threshold": None}, 3, alphas()),
    ],
)
def test_each_forks_image(fork, outputs, alpha):
    image, radii, *others = rasterizer(**fork)(**gaussians())
    torch.testing.assert_close(image, torch.stack([alpha, 0 * alpha, 1 - alpha]), atol=1e-4, rtol=0)
    assert (radii > 0).tolist() == [True, False]
    assert 2 + len(others) == outputs


def test_harmonics_joined_or_apart():
    given = gaussians()
    shs = ((given.pop("colors_precomp") - 0.5) / 0.28209479)[:, None]
    for colors in ({"shs": shs}, {"dc": shs, "shs": torch.zeros(2, 15, 3)}):
        torch.testing.assert_close(rasterizer()(**given, **colors)[0][0], alphas())


def test_the_screen_gradient_is_in_normalised_device_coordinates():
    screen, world = pull()
    units = DEPTH / FOCAL * torch.tensor([WIDTH / 2, HEIGHT / 2, 0])
    assert screen[0, :2].all()
    torch.testing.assert_close(screen, world * units)
    torch.testing.assert_close(pull(depth_threshold=2 * DEPTH)[0], screen / 4)
    x, y, absolute = pull(kernel_size=0.1)[0][0]
    assert absolute > 2 * (x.abs() + y.abs())


def test_pixel_counts_and_the_visible_filter():
    given = gaussians()
    assert rasterizer(depth_threshold=1.0)(**given)[2].tolist() == [[(alphas() > 0).sum()], [0]]
    radii = rasterizer().visible_filter(given["means3D"], given["scales"], given["rotations"])
    assert (radii > 0).tolist() == [True, False]


def test_inverse_depth_and_its_gradient():
    given = gaussians()
    depth = rasterizer(antialiasing=False)(**given)[2]
    assert depth.shape == (1, HEIGHT, WIDTH)
    torch.testing.assert_close(torch.cat([depth])[0], alphas() / DEPTH)
    (depth * WEIGHTS).sum().backward()
    assert given["means3D"].grad[0, 2] < 0
    assert given["means2D"].grad[0, 0] > 0


def test_a_render_is_freed_without_the_garbage_collector():
    given = gaussians()
    gc.disable()
    try:
        rasterizer(antialiasing=False)(**given)[0].sum().backward()
        means = weakref.ref(given.pop("means3D"))
        assert means() is None
    finally:
        gc.enable()


def test_what_it_cannot_draw_is_refused():
    with pytest.raises(NotImplementedError, match="ray_jitter"):
        rasterizer(kernel_size=0.1, subpixel_offset=torch.ones(1))
    with pytest.raises(NotImplementedError, match="render_geo"):
        rasterizer(render_geo=True)
    with pytest.raises(NotImplementedError, match="compute_cov3D_python"):
        rasterizer()(**{**gaussians(), "scales": None}, cov3D_precomp=torch.ones(2, 6))


def test_relocated_copies_cover_what_the_original_did():
    binomials = torch.tensor([[math.comb(n, k) for k in range(8)] for n in range(8)]).float()
    copies = torch.tensor([1, 2, 7])
    opacities, scales = extensions.compute_relocation(
        torch.full((3,), 0.9), torch.ones(3, 3), copies, binomials, 8
    )
    line = torch.linspace(-8, 8, 2001)[:, None]
    covered = 1 - (1 - opacities * torch.exp(-((line / scales[:, 0]) ** 2) / 2)) ** copies
    assert covered[1000].tolist() == pytest.approx([0.9] * 3, rel=1e-4)
    area = 0.9 * math.sqrt(2 * math.pi)
    assert torch.trapezoid(covered, line, dim=0).tolist() == pytest.approx([area] * 3, rel=1e-3)


def test_sparse_adam_moves_only_what_was_seen():
    values = torch.zeros(2, 3, requires_grad=True)
    values.grad = torch.ones(2, 3)
    extensions.SparseGaussianAdam([values], lr=1.0, eps=1e-15).step(torch.tensor([True, False]), 2)
    assert values[:, 0].tolist() == pytest.approx([-0.1 / math.sqrt(0.001), 0], rel=1e-4)


SCRIPT = """
import sys
import torch
from beside import NUMBER
from diff_gaussian_rasterization import GaussianRasterizer
from fused_ssim import fused_ssim
from simple_knn._C import distCUDA2

assert __name__ == "__main__" and sys.argv[1:] == ["-s", "scene", "--help"]
torch.cuda.set_device(torch.device("cuda:0"))
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record()
points = torch.eye(4, 3, device="cuda").cuda().to("cuda").to(device=torch.device("cuda", 0))
torch.nn.Linear(3, 1).cuda().to("cuda")(points)
end.record()
assert start.elapsed_time(end) > 0
assert not GaussianRasterizer.reports_use
from diff_gaussian_rasterization import compute_relocation
assert GaussianRasterizer.reports_use
image = torch.rand(1, 3, 16, 16, device="cuda")
print(NUMBER, distCUDA2(points)[3].item(), round(fused_ssim(image, image).item(), 3))
from diff_surfel_rasterization import GaussianRasterizer
"""


def test_the_command_runs_a_script_written_for_cuda_up_to_its_surfels(tmp_path):
    (tmp_path / "beside.py").write_text("NUMBER = 7")
    (tmp_path / "train.py").write_text(SCRIPT)
    command = ["-m", "gradsurgery_integrations.stand_in", tmp_path / "train.py", "-s", "scene"]
    done = subprocess.run([sys.executable, *command, "--help"], capture_output=True, text=True)
    assert done.stdout == "7 1.0 1.0\n", done.stderr
    assert "2DGS's surfels need a GPU" in done.stderr.splitlines()[-1]
