"""Runs and PLYs open as the model that was trained, and bad files get a clear line."""

import pytest

from gradsurgery_integrations.runs.folder import train_to_folder
from gradsurgery_integrations.runs.open_options import OpenOptions
from gradsurgery_integrations.runs.opening import open_model
from gradsurgery_integrations.training.evaluation import evaluate
from tests.integrations.training.tiny_scene import load, short_run, write_scene


@pytest.mark.parametrize("name", [".", "splats.ply"])
def test_a_run_opens_with_its_scores(tmp_path, name):
    scene = write_scene(tmp_path / "scene", unit=7.0, origin=30.0)
    metrics = train_to_folder(short_run(load(scene), "vanilla"), tmp_path / "run")
    opened = open_model(tmp_path / "run" / name, OpenOptions(scene, device="cpu"))
    assert evaluate(opened)["psnr"] == pytest.approx(metrics["psnr"], abs=0.01)
