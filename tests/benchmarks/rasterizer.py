"""Time the CPU rasterizer and the loss on splats trained on the demo city.

python tests/benchmarks/rasterizer.py fit splats.pt
python tests/benchmarks/rasterizer.py time splats.pt
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from gradsurgery_integrations.losses import photometric_loss
from gradsurgery_integrations.raster import rasterization

GAUSSIANS = 25_000
VIEWS = 24


def fit(path):
    from gradsurgery_integrations.city import write_city
    from gradsurgery_integrations.training.capture import Capture
    from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings
    from gradsurgery_integrations.training.trainer import Trainer

    with tempfile.TemporaryDirectory() as folder:
        write_city(Path(folder) / "city")
        capture = Capture(Path(folder) / "city", DataOptions(device="cpu"))
        trainer = Trainer(capture, Settings(budget=Budget(renders=3000, max_gaussians=GAUSSIANS)))
        trainer.train_until(3000)
    cameras = [capture.cameras[index] for index in capture.train]
    cameras = [(c.world_to_camera, c.intrinsics, c.width, c.height, c.near_plane) for c in cameras]
    torch.save((trainer.backbone.export(), cameras[:: len(cameras) // VIEWS][:VIEWS]), path)


def subdivided(splats, count):
    """`count` activated Gaussians that cover the same area: each is split into smaller ones."""
    parents = torch.arange(count) % len(splats["means"])
    pieces = count / len(splats["means"])
    means, quats, scales, opacities, sh0, higher = (
        splats[name][parents] for name in ("means", "quats", "scales", "opacities", "sh0", "shN")
    )
    scales = scales.exp()
    if pieces > 2:
        means = means + torch.randn_like(means) * scales.median(1, keepdim=True).values
        scales = scales / pieces**0.5
    return [t.requires_grad_() for t in (means, quats, scales, opacities.sigmoid(), sh0, higher)]


def time_view(leaves, camera, zoom):
    """Milliseconds for the rasterizer's forward and backward passes, and for both of the loss's."""
    viewmat, intrinsics, width, height, near_plane = camera
    intrinsics = intrinsics * torch.tensor([[zoom], [zoom], [1]])
    width, height = round(width * zoom), round(height * zoom)
    target = torch.rand(height, width, 3)
    clock = [time.perf_counter()]
    image = rasterization(
        *leaves[:4], tuple(leaves[4:]), viewmat, intrinsics, width, height, near_plane,
        sh_degree=3, packed=False, absgrad=True, rasterize_mode="antialiased",
    )[0][0]  # fmt: skip
    clock.append(time.perf_counter())
    (d_image,) = torch.autograd.grad(photometric_loss(image, target), image)
    clock.append(time.perf_counter())
    torch.autograd.grad(image, leaves, d_image)
    clock.append(time.perf_counter())
    forward, loss, backward = (1e3 * (clock[i + 1] - clock[i]) for i in range(3))
    return forward, backward, loss


def report(path):
    splats, cameras = torch.load(path, weights_only=True)
    print(f"{len(splats['means'])} trained Gaussians; milliseconds, mean over {len(cameras)} views")
    first_call = sum(time_view(subdivided(splats, GAUSSIANS), cameras[0], 1.0)) / 1e3
    print(f"First call, with any compilation: {first_call:.1f} s")
    print("| Gaussians | Image | Threads | Forward | Backward | Loss, both passes |")
    for count, zoom in ((GAUSSIANS, 1.0), (10 * GAUSSIANS, 1.0), (GAUSSIANS, 10**0.5)):
        leaves = subdivided(splats, count)
        size = "x".join(str(round(side * zoom)) for side in cameras[0][2:4])
        for threads in (1, 2):
            torch.set_num_threads(threads)
            runs = [[time_view(leaves, camera, zoom) for camera in cameras] for _ in range(3)]
            means = torch.tensor(runs).median(0).values.mean(0)
            print(f"| {count:,} | {size} | {threads} |", *(f"{mean:.1f} |" for mean in means))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["fit", "time"])
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    (fit if arguments.action == "fit" else report)(arguments.path)
