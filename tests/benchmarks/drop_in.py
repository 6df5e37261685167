"""Inria's own train.py on the CPU stand-in: stock, against the how-to's diff, at equal renders.

python -m tests.benchmarks.drop_in CHECKOUT SCENE [--renders 1000 3000] [--validation]

Both sides densify at four times the stock threshold, at which such small images get over 30
Gaussians per pixel. `--flags ''` restores it.

Prints a line of JSON per run. Inria's reader writes `points3D.ply` into the scene.
"""

import contextlib
import functools
import io
import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import tyro

from gradsurgery_integrations import stand_in
from tests.integrations.repos.how_to import applied, diffs_under, with_arguments

# The helper's further arguments, and its renders per iteration.
VARIANTS = {
    "stock": (None, 1),
    "default": ("", 1),
    "no_exposure": ("exposure=False", 1),
    "crossgrad": ("recipe='crossgrad', seed=SEED", 2),
}


def trainer(checkout, arguments):
    """The part of train.py above its command line, and the command line."""
    source = (checkout / "train.py").read_text(encoding="utf-8")
    if arguments is not None:
        diff = with_arguments(diffs_under("Inria 3DGS")[0], arguments)
        source = applied(diff, source)
    definitions, command = source.split('if __name__ == "__main__":')
    return definitions, "if True:" + command


def hold_out_validation_views(scene_class):
    class Validating(scene_class):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            cameras = sorted(self.getTrainCameras(), key=lambda camera: camera.image_name)
            self.test_cameras[1.0] = cameras[3::7]
            self.train_cameras[1.0] = [each for each in cameras if each not in cameras[3::7]]

    return Validating


def psnr(render, scene, arguments):
    def of(camera):
        image = render(camera, scene.gaussians, *arguments)["render"].clamp(0, 1)
        return -10 * (image - camera.original_image).square().mean().log10().item()

    return round(float(np.mean([of(camera) for camera in scene.getTestCameras()])), 3)


def train(checkout, scene, variant, budgets, seed, width, validation, flags):
    """One run to the last of `budgets`, scored at each."""
    arguments, views = VARIANTS[variant]
    definitions, command = trainer(checkout, arguments)
    names, scores = {"__name__": "train", "SEED": seed}, []

    def report(_writer, iteration, *others):
        *_, trained, render, render_arguments, _ = others
        if iteration * views in budgets:
            scores.append(
                {
                    "renders": iteration * views,
                    "psnr": psnr(render, trained, render_arguments),
                    "uncorrected": psnr(names["render"], trained, render_arguments),
                    "gaussians": len(trained.gaussians.get_xyz),
                }
            )

    exec(definitions, names)
    names["Scene"].save = lambda *_: None
    if validation:
        names["Scene"] = hold_out_validation_views(names["Scene"])
    names.update(training_report=report, TENSORBOARD_FOUND=False)
    names["safe_state"] = lambda _: (random.seed(seed), torch.manual_seed(seed))
    with tempfile.TemporaryDirectory() as out:
        sys.argv = ["train.py", "-s", str(scene), "-m", out, "-r", str(width), "--eval", *flags]
        sys.argv += ["--iterations", str(budgets[-1] // views), "--disable_viewer"]
        names["network_gui"].try_connect = lambda: None
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            exec(command, names)
    return scores


def main(
    checkout: Path,
    scene: Path,
    /,
    renders: tuple[int, ...] = (1000, 3000),
    seeds: tuple[int, ...] = (0, 1, 2),
    variants: tuple[str, ...] = ("stock", "default"),
    width: int = 160,
    validation: bool = False,
    flags: str = "--densify_grad_threshold 0.0008",
):
    stand_in.install()
    sys.path.insert(0, str(checkout))
    # The same steps, sooner.
    torch.optim.Adam.__init__ = functools.partialmethod(torch.optim.Adam.__init__, fused=True)
    for seed in seeds:
        for variant in variants:
            # Only the default depends on the run's length. Other runs start longer ones.
            whole = variant in ("stock", "crossgrad")
            for budgets in [sorted(renders)] if whole else [[each] for each in renders]:
                options = budgets, seed, width, validation, flags.split()
                for score in train(checkout, scene, variant, *options):
                    run = {"scene": scene.name, "variant": variant, "seed": seed}
                    print(json.dumps(run | score), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
