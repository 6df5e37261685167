"""gsplat's own simple_trainer.py on our CPU rasterizer: stock, against the how-to's diff.

python -m tests.benchmarks.drop_in_gsplat CHECKOUT SCENE [--renders 1000 3000] [--width 240]

CHECKOUT is of gsplat 1.5.3. Our reader stands in for its parser, which needs a fork of pycolmap,
and SSIM counts the image's border. Both sides densify at `--threshold`, by default four times the
stock one. Prints a line of JSON per run.
"""

import contextlib
import functools
import io
import json
import sys
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import gsplat.rendering
import numpy as np
import torch
import torch._dynamo  # Adam imports it late, and it must see torch's own devices
import torchmetrics.image  # noqa: F401  (before its LPIPS, which is not reported, is stubbed)
import tyro
from scipy.spatial import KDTree

from gradsurgery_integrations import raster, stand_in
from gradsurgery_integrations.scenes import load_scene
from tests.integrations.repos.how_to import applied, diffs_under

UNUSED = ("gsplat_viewer", "nerfview", "sklearn.neighbors", "torchmetrics.image.lpip", "viser")


def parsed(folder, width):
    from datasets import normalize

    scene = load_scene(folder, max_width=width)
    similarity = normalize.similarity_from_cameras(scene.poses)
    poses = normalize.transform_cameras(similarity, scene.poses)
    positions = poses[:, :3, 3]
    return SimpleNamespace(
        scene=scene,
        camtoworlds=poses,
        points=normalize.transform_points(similarity, scene.points),
        points_rgb=255 * scene.colors,
        scene_scale=np.linalg.norm(positions - positions.mean(axis=0), axis=1).max(),
    )


class Views:
    def __init__(self, parser, split, **_):
        self.parser = parser
        self.indices = parser.scene.train_indices if split == "train" else parser.scene.test_indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, item):
        scene, index = self.parser.scene, self.indices[item]
        return {
            "K": torch.tensor(scene.views[index].intrinsics).float(),
            "camtoworld": torch.tensor(self.parser.camtoworlds[index]).float(),
            "image": 255 * scene.photo(index).rgb,
            "image_id": item,
        }


def make_importable(examples):
    stand_in.install()
    sys.path.insert(0, str(examples))
    sys.modules.update({name: MagicMock() for name in UNUSED})
    sys.modules["datasets"] = ModuleType("datasets")  # or Hugging Face's would be found first
    sys.modules["datasets"].__path__ = [str(examples / "datasets")]
    sys.modules["datasets.colmap"] = SimpleNamespace(Parser=None, Dataset=Views)
    gsplat.rendering.rasterization = raster.rasterization
    torch.cuda.max_memory_allocated = lambda: 0
    loader = torch.utils.data.DataLoader
    torch.utils.data.DataLoader = lambda views, shuffle, **_: loader(views, shuffle=shuffle)
    # The same steps, sooner.
    torch.optim.Adam.__init__ = functools.partialmethod(torch.optim.Adam.__init__, fused=True)


def train(source, parser, renders, seed, threshold):
    trainer = sys.modules["simple_trainer"] = ModuleType("simple_trainer")
    exec(source, vars(trainer))
    ssim, set_seed = trainer.fused_ssim, trainer.set_random_seed
    vars(trainer).update(
        Parser=lambda **_: parser,
        knn=lambda points, k: points.new_tensor(KDTree(points).query(points, k)[0]),
        fused_ssim=lambda first, second, padding: ssim(first, second),
        set_random_seed=lambda stock: set_seed(stock + seed),
        LearnedPerceptualImagePatchSimilarity=lambda **_: torch.nn.L1Loss(),
    )
    with tempfile.TemporaryDirectory() as out:
        config = trainer.Config(result_dir=out, disable_viewer=True, max_steps=renders)
        config.strategy.grow_grad2d = threshold

        def scores():
            runner.eval(step=0)
            return json.loads(Path(out, "stats", "val_step0000.json").read_text())

        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            runner = trainer.Runner(0, 0, 1, config)
            runner.train()
            corrected = scores()
            runner.dropin = SimpleNamespace(shown=lambda colors, _: colors)
            uncorrected = scores()
    return {
        "psnr": round(corrected["psnr"], 3),
        "uncorrected": round(uncorrected["psnr"], 3),
        "gaussians": corrected["num_GS"],
    }


def main(
    checkout: Path,
    scene: Path,
    /,
    renders: tuple[int, ...] = (1000, 3000),
    seeds: tuple[int, ...] = (0, 1, 2),
    variants: tuple[str, ...] = ("stock", "default"),
    width: int = 240,
    threshold: float = 0.0008,
):
    make_importable(checkout / "examples")
    stock = (checkout / "examples" / "simple_trainer.py").read_text(encoding="utf-8")
    sources = {"stock": stock, "default": applied(diffs_under("gsplat")[0], stock)}
    parser = parsed(scene, width)
    for seed in seeds:
        for budget in renders:
            for variant in variants:
                run = {"scene": scene.name, "variant": variant, "seed": seed, "renders": budget}
                score = train(sources[variant], parser, budget, seed, threshold)
                print(json.dumps(run | score), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
