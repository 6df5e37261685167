"""Test PSNR with and without exposure, by seed.

python tests/benchmarks/exposure.py SCENE [--downscale 2] [--gains] [--no-exposure]
"""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro
from PIL import Image

from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.evaluation import score_model
from gradsurgery_integrations.training.recipes import RECIPES
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings


def with_random_gains(capture, folder, seed):
    """A copy of a COLMAP scene, with each training photo 0.75 to 1.3 times as bright."""
    shutil.copytree(capture.path, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    gains = np.random.default_rng(seed).uniform(0.75, 1.3, len(capture.train))
    for index, gain in zip(capture.train, gains, strict=True):
        path = folder / "images" / capture.scene.views[index].name
        pixels = np.asarray(Image.open(path).convert("RGB")) * gain
        Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8)).save(path, "PNG")
    print(f"The gains' geometric mean is {np.exp(np.log(gains).mean()):.3f}.")
    return Capture(folder, capture.options)


def main(
    scene: tyro.conf.Positional[Path],
    downscale: float = 1,
    gains: bool = False,
    exposure: bool = True,
    size_limit: bool = True,
    seeds: tuple[int, ...] = (0, 1, 2),
):
    original = Capture(scene, DataOptions(downscale=downscale))
    recipe = replace(RECIPES["default"], exposure=exposure, size_limit=size_limit)
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            capture = with_random_gains(original, Path(scratch), seed) if gains else original
            run = Run(capture, Settings(recipe, Budget(renders=3000, max_gaussians=60_000), seed))
            metrics, bare = run.finish(), score_model(capture, run.trainer.backbone)
        regimes = ", ".join(f"{k} {group['psnr']:.2f}" for k, group in metrics["groups"].items())
        print(
            f"{scene.name}, seed {seed}: {metrics['regime_mean']['psnr']:.3f} dB ({regimes}), "
            f"{bare['regime_mean']['psnr']:.3f} dB with test views uncorrected",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
