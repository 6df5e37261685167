"""Check a run's files in real viewers: make viewers. See docs/sharing.md.

For each scene this trains a small model, scores splats.ply in PlayCanvas and Spark, and saves
what SuperSplat's viewer and Spark first show of splats.spz. Look at those pictures.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import tyro
from PIL import Image

from gradsurgery_integrations.city import write_city
from gradsurgery_integrations.losses import psnr
from gradsurgery_integrations.runs.folder import train_to_folder
from gradsurgery_integrations.runs.open_options import OpenOptions
from gradsurgery_integrations.runs.opening import open_model
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings
from tests.benchmarks.browser import opengl_camera, viewer

MEAN_LOSS, WORST_LOSS, SIZE_RATIO = 0.5, 1.5, 6  # the targets: dB in PlayCanvas, and PLY / SPZ
FIRST_VIEW = {"width": 600, "height": 400}


def main(
    scenes: tyro.conf.Positional[list[str]],
    out: Path = Path("results/viewers"),
    renders: int = 2_000,
    downscale: float = 2,
):
    """`scenes` are folders, or `city` for the demo's at its own size. `out` has node_modules."""
    modules, passed = out.resolve() / "node_modules", []
    for name in scenes:
        scene, factor = (out / "city_photos", 1) if name == "city" else (Path(name), downscale)
        if name == "city" and not scene.exists():
            write_city(scene)
        run, capture = out / Path(name).name, Capture(scene, DataOptions(downscale=factor))
        settings = Settings(budget=Budget(renders=renders, max_gaussians=30_000))
        metrics = train_to_folder(Run(capture, settings), run, existing="resume")
        print(f"{run.name}: {metrics['psnr']:.2f} dB with each view's exposure", flush=True)
        ply = open_model(run / "splats.ply", OpenOptions(scene, factor))
        passed += [check_ply(ply, run, modules), check_spz(run, metrics, modules)]
    sys.exit(0 if all(passed) else "A target was missed.")


@torch.no_grad()
def check_ply(ply, run, modules):
    capture, views = ply.capture, ply.capture.scored

    def scores(images):
        photos = (capture.photos[index].rgb.cpu() for index in views)
        pairs = zip(images, photos, strict=True)
        return np.array([float(psnr(image.cpu().clamp(0, 1), photo)) for image, photo in pairs])

    cameras = [capture.cameras[index] for index in views]
    ours = scores(ply.backbone.render(camera).rgb for camera in cameras)
    unculled = (ply.backbone.render(replace(camera, near_plane=1e-6)).rgb for camera in cameras)
    changes = {"no near plane": scores(unculled) - ours}
    for name in ("playcanvas", "spark"):
        with viewer(name, run / "splats.ply", modules) as draw:
            pictures = [draw(**opengl_camera(capture.scene.views[index])) for index in views]
        changes[name] = scores(torch.tensor(np.array(each)) / 255 for each in pictures) - ours
    print(f"  splats.ply: {ours.mean():.2f} dB over {len(views)} test views")
    for name, change in changes.items():
        print(f"  {name:>13}: {change.mean():+.3f} on average, {change.min():+.2f} at worst")
    return changes["playcanvas"].mean() >= -MEAN_LOSS and changes["playcanvas"].min() >= -WORST_LOSS


def check_spz(run, metrics, modules):
    spz, pictures = run / "splats.spz", []
    for name in ("supersplat", "spark"):
        with viewer(name, spz, modules) as draw:
            pictures.append(draw(**FIRST_VIEW))
    Image.fromarray(np.hstack(pictures)).save(run.with_suffix(".png"))
    with viewer("readers", spz, modules) as answer:
        read = answer()
    ratio = (run / "splats.ply").stat().st_size / spz.stat().st_size
    print(f"  splats.spz: 1/{ratio:.1f} of the PLY, first views in {run.with_suffix('.png')}")
    print(f"  read as {read}", flush=True)
    expected = {"gaussians": metrics["spz"]["gaussians"], "antialiased": True}
    return ratio >= SIZE_RATIO and all(found == expected for found in read.values())


if __name__ == "__main__":
    tyro.cli(main)
