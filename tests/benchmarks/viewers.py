"""Test PSNR of the exported Gaussians, rendered at several sizes and averaged back down.

python tests/benchmarks/viewers.py SCENE [--downscale 2]
"""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
import tyro
from torch.nn.functional import avg_pool2d

from gradsurgery_integrations.losses import psnr
from gradsurgery_integrations.training.backbones.fitting import for_stock_filter, plain_model
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.recipes import RECIPES
from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings
from gradsurgery_integrations.training.trainer import Trainer

ZOOMS = (1, 2, 4)


@torch.no_grad()
def score(capture, model, index, zoom):
    camera = capture.cameras[index].zoomed(zoom, 0, 0)
    camera = replace(camera, width=camera.width * zoom, height=camera.height * zoom)
    image = avg_pool2d(model.render(camera).rgb.clamp(0, 1).permute(2, 0, 1), zoom)
    return float(psnr(image.permute(1, 2, 0), capture.photos[index].rgb))


def main(scene: tyro.conf.Positional[Path], renders: int = 2_000, downscale: int = 1):
    capture = Capture(scene, DataOptions(downscale=downscale))

    def trained(recipe):
        trainer = Trainer(
            capture, Settings(replace(RECIPES[recipe], exposure=False), Budget(renders=renders))
        )
        trainer.train_until(renders)
        return trainer.backbone

    stock, ours = trained("vanilla"), trained("default")
    models = {
        "vanilla, 3DGS filter": stock,
        "default, refitted, 3DGS filter": for_stock_filter(ours),
        "default, antialiased": ours,
        "default, not refitted, 3DGS filter": plain_model(ours.export(), stock.setup),
    }
    regimes = capture.by_regime(capture.scored).values()
    print(" " * 36, *(f"{zoom:5}x" for zoom in ZOOMS))
    for name, model in models.items():
        means = (
            fmean(fmean(score(capture, model, index, zoom) for index in views) for views in regimes)
            for zoom in ZOOMS
        )
        print(f"{name:36}", *(f"{mean:6.2f}" for mean in means))


if __name__ == "__main__":
    tyro.cli(main)
