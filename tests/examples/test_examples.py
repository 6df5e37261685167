"""Every example, run small."""

import runpy

import numpy as np
import pytest
import torch
from PIL import Image

from gradsurgery import available_rules
from gradsurgery_integrations.city import write_city
from tests.examples.loading import EXAMPLES, example


def assert_drawn(path):
    with Image.open(path) as picture:
        assert np.asarray(picture.convert("L")).std() > 10


def test_quickstart(capsys):
    runpy.run_path(str(EXAMPLES / "quickstart.py"))
    assert capsys.readouterr().out == "tensor([0.5000, 1.5000])\n"


def test_train_gsplat(tmp_path, device):
    script, out = example("train_gsplat"), tmp_path / "results" / "splats.ply"
    folder = write_city(tmp_path / "city", width=48, height=32, aerial_views=24, street_views=16)
    scene = script.load_scene(folder)
    before = script.evaluate(scene, script.create_splats(scene, device.type))
    config = script.Config(folder, out, steps=50, device=device.type)

    after = script.main(config)
    assert set(after) == {"near", "far"}
    assert all(after[regime] > before[regime] + 1 for regime in after)
    written = out.read_bytes()
    assert int(written.split(b"element vertex ")[1].split()[0]) > len(scene.points)
    with pytest.raises(SystemExit, match="exists"):
        script.main(config)
    assert out.read_bytes() == written


def test_multi_task(tmp_path):
    losses = example("multi_task").main(steps=100, seeds=1, out=tmp_path / "new" / "plot.png")
    assert all(each[0, -1, 0] < each[0, 0, 0] for each in losses.values())
    assert (losses["imtl_g"][0, -1, 1:] < losses["sum"][0, -1, 1:]).all()
    assert_drawn(tmp_path / "new" / "plot.png")


def test_pinn(tmp_path):
    script = example("pinn")
    exact = script.losses_of(lambda x: (script.FREQUENCY * x).sin())
    assert max(exact.values()) < 1e-6
    errors = script.main(steps=20, seeds=1, out=tmp_path / "plot.png")
    assert len({each[0, -1] for each in errors.values()}) == len(script.RECIPES)
    assert np.isfinite(list(errors.values())).all()
    assert_drawn(tmp_path / "plot.png")


def test_rules(tmp_path):
    script = example("rules")
    paths = script.main(steps=5, out=tmp_path / "plot.png", dpi=30)
    assert list(paths) == available_rules()
    for rule, (path, *_) in paths.items():
        first, last = script.objectives(torch.tensor(path[[0, -1]]).float()).sum(1)
        assert last < first, rule
    end = torch.tensor(script.descend("sum", script.STARTS[0], 150)[-1]).float()
    assert (script.pareto_set() - end).norm(dim=1).min() < 0.05
    assert_drawn(tmp_path / "plot.png")
