"""The scores of the published protocol, on small scenes in the benchmarks' layouts."""

import json
import math

import numpy as np
import pytest
from PIL import Image

from gradsurgery_integrations.cli import main
from gradsurgery_integrations.training.evaluation import evaluate, render_and_photo
from tests.integrations.training.tiny_scene import load, short_run, write_scene


def test_masked_pixels_count_as_perfect_in_8_bit_images(tmp_path):
    capture = load(write_scene(tmp_path, masks=True))
    trainer = short_run(capture, "vanilla").trainer
    metrics = evaluate(trainer)
    for view in metrics["views"]:
        render = (render_and_photo(trainer, view["index"])[0].numpy() * 255).astype(np.uint8)
        photo, mask = (
            np.array(Image.open(tmp_path / f / view["name"])) for f in ("images", "masks")
        )
        errors = (render / 255 - photo / 255) * (mask[..., None] > 0)
        assert view["published"]["psnr"] == pytest.approx(
            -10 * np.log10(np.mean(errors**2)), abs=1e-3
        )
    flattery = metrics["published"]["psnr"] - metrics["psnr"]
    assert flattery == pytest.approx(10 * math.log10(24 / 18), abs=0.1)  # 6 of 24 columns
    assert metrics["published"]["ssim"] > metrics["ssim"]
    assert metrics["published"]["test_sets"] == {}


def test_uc_gs_test_sets_are_reported_apart(tmp_path, capsys):
    class Names(str):
        def format(self, index, **_):
            return f"{'eval' if index < 2 else 'train'}_{index}.png"

    scene, out = tmp_path / "NYC", tmp_path / "out"
    write_scene(scene / "traina20g1.5", name=Names())
    write_scene(scene / "test1.6", name=Names(), heights=(1.1, 1.1))
    write_scene(scene / "test1.6d5", name=Names(), heights=(1.2,))
    flags = ["--out", str(out), "--renders", "8", "--max-gaussians", "600", "--device", "cpu"]
    assert main(["compare", str(scene), "--recipes", "vanilla", "--seeds", "1", *flags]) == 0
    (run,) = (json.loads(path.read_text()) for path in out.glob("runs/*.json"))
    sets = run["published"]["test_sets"]
    assert {name: part["views"] for name, part in sets.items()} == {
        "held-out": 2, "raised": 2, "tilted": 1,
    }  # fmt: skip
    (tilted,) = (view for view in run["views"] if view["name"].startswith("test1.6d5/"))
    assert sets["tilted"]["psnr"] == tilted["published"]["psnr"]
    row = ["vanilla", *(f"{part['psnr']:.2f}" for part in (*sets.values(), run["published"]))]
    assert row in [line.split() for line in capsys.readouterr().out.splitlines()]
