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
    errors = example("multi_task").main(steps=60, seeds=1, out=tmp_path / "new" / "plot.png")
    plain = errors.pop("sum")
    assert all(each < plain for each in errors.values())
    assert_drawn(tmp_path / "new" / "plot.png")


def test_pinn(tmp_path):
    script = example("pinn")
    assert max(script.losses_of(script.exact).values()) < 1e-6
    errors = script.main(steps=12, seeds=1, out=tmp_path / "plot.png")
    assert len({each[0] for each in errors.values()}) == len(script.RECIPES)
    assert np.isfinite(list(errors.values())).all()
    assert_drawn(tmp_path / "plot.png")


def test_tuning_goes_by_validation_data_and_passes_over_runs_that_diverge():
    comparison = example("comparison")

    def setup(lr):
        errors = {"validation": {1: np.nan, 2: 0.1, 3: 0.2}, "test": {1: 1.0, 2: 1.0, 3: 0.0}}
        opt = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr)
        return comparison.Training(opt, lambda: None, lambda split: errors[split][lr])

    choices = {"lr": (1, 3, 2), "unused": (0, 1)}
    assert comparison.tuned(setup, {"lr": 3}, choices, steps=2) == {"lr": 2}


def test_two_tasks(tmp_path):
    script = example("two_tasks")
    published_optimum = torch.tensor([0, -8.3552], requires_grad=True)
    (script.objectives(published_optimum) / script.SCALES).sum().backward()
    assert published_optimum.grad.norm() < 0.01
    gaps = script.main(steps=450, lr=0.1, out=tmp_path / "plot.png")
    assert gaps["cagrad"].max() < 0.5
    assert_drawn(tmp_path / "plot.png")


def test_rules(tmp_path):
    script = example("rules")
    paths = script.main(steps=5, out=tmp_path / "plot.png", dpi=30)
    left_out = {"db_mtl", "dwa", "famo", "geometric", "stch", "uncertainty"}
    assert set(available_rules()) - set(paths) == left_out
    for rule, (path, *_) in paths.items():
        first, last = script.objectives(torch.tensor(path[[0, -1]]).float()).sum(1)
        assert last < first, rule
    end = torch.tensor(script.descend("sum", script.STARTS[0], 150)[-1]).float()
    assert (script.pareto_set() - end).norm(dim=1).min() < 0.05
    assert_drawn(tmp_path / "plot.png")
