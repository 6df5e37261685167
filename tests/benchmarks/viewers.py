"""Test PSNR of a trained model under the screen filters that viewers use.

python tests/benchmarks/viewers.py SCENE [--downscale 2] [--recipe default]
"""

from pathlib import Path
from statistics import fmean

import torch
import tyro
from torch.nn.functional import avg_pool2d

from gradsurgery_integrations.losses import psnr
from gradsurgery_integrations.raster import rasterization
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.recipes import named_recipe
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings

FILTERS = [("antialiased", 0.1), ("antialiased", 0.3), ("classic", 0.3)]


def render(splats, camera, zoom, **options):
    """Render at `zoom` times the photo's size, then average back down to it."""
    intrinsics = camera.intrinsics.clone()
    intrinsics[:, :2] *= zoom
    rgb, _, _ = rasterization(
        splats["means"], splats["quats"], splats["scales"].exp(), splats["opacities"].sigmoid(),
        torch.cat([splats["sh0"], splats["shN"]], 1), camera.world_to_camera, intrinsics,
        camera.width * zoom, camera.height * zoom, near_plane=camera.near_plane, sh_degree=3,
        packed=False, **options,
    )  # fmt: skip
    return avg_pool2d(rgb[0].clamp(0, 1).permute(2, 0, 1), zoom).permute(1, 2, 0)


def main(
    scene: tyro.conf.Positional[Path],
    recipe: str = "default",
    renders: int = 2_000,
    downscale: int = 1,
):
    capture = Capture(scene, DataOptions(downscale=downscale))
    run = Run(capture, Settings(named_recipe(recipe), Budget(renders=renders)))
    run.finish()
    splats = run.trainer.backbone.export()

    def score(index, zoom, **options):
        image = render(splats, capture.cameras[index], zoom, **options)
        return float(psnr(image, capture.photos[index].rgb))

    print("mode         eps2d  zoom   PSNR")
    for zoom in (1, 4):
        for mode, eps2d in FILTERS:
            mean = fmean(
                fmean(score(index, zoom, rasterize_mode=mode, eps2d=eps2d) for index in views)
                for views in capture.by_regime(capture.scored).values()
            )
            print(f"{mode:12} {eps2d:5} {zoom:5} {mean:6.2f}")


if __name__ == "__main__":
    tyro.cli(main)
