"""Test PSNR and time of each backbone, and the PSNR of the plain Gaussians that it exports.

python tests/benchmarks/backbones.py SCENE [--downscale 2] [--backbones scaffold] [--seeds 0]
"""

import itertools
from pathlib import Path

import tyro

from gradsurgery_integrations.training.backbones import BACKBONES
from gradsurgery_integrations.training.backbones.fitting import plain_model
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.evaluation import score_model
from gradsurgery_integrations.training.recipes import named_recipe
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings


def exported_psnr(trainer):
    plain = plain_model(trainer.backbone.export(), trainer.backbone.setup)
    return score_model(trainer.capture, plain, expose=trainer.expose)["psnr"]


def main(
    scene: tyro.conf.Positional[Path],
    backbones: tuple[str, ...] = tuple(BACKBONES),
    recipes: tuple[str, ...] = ("crossgrad", "default"),
    seeds: tuple[int, ...] = (0, 1, 2),
    renders: int = 2_000,
    downscale: int = 1,
    device: str = "cpu",
):
    capture = Capture(scene, DataOptions(downscale=downscale, device=device))
    print("backbone  recipe    seed   PSNR  exported  Gaussians  ms/view")
    for backbone, recipe, seed in itertools.product(backbones, recipes, seeds):
        run = Run(capture, Settings(named_recipe(recipe), Budget(backbone, renders), seed))
        metrics = run.finish()
        print(
            f"{backbone:9} {recipe:9} {seed:4} {metrics['psnr']:6.2f} "
            f"{exported_psnr(run.trainer):9.2f} {metrics['gaussians']:10,} "
            f"{1e3 * metrics['seconds'] / renders:8.1f}",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
