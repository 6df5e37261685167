"""What every backbone beyond plain 3DGS must do on the one training loop."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gradsurgery import available_rules
from gradsurgery_integrations.runs.checkpoint import load_checkpoint, save_checkpoint
from gradsurgery_integrations.runs.exports import write_model
from gradsurgery_integrations.training.evaluation import evaluate
from gradsurgery_integrations.training.recipes import RECIPES
from tests.integrations.training.backbones.backbone_runs import backbone_run
from tests.integrations.training.tiny_scene import assert_same_model, load, read_ply, write_scene


@pytest.fixture(params=["pixel", "scaffold"])
def backbone(request):
    return request.param


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("floor"))


@pytest.fixture(scope="module")
def capture(scene):
    return load(scene)


def gain(run):
    before = evaluate(run.trainer)["psnr"]
    run.trainer.train_until(run.trainer.settings.budget.renders)
    return evaluate(run.trainer)["psnr"] - before


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_learns_and_grows_within_the_cap(scene, backbone, recipe, device):
    # Anchors start without colour, so they take longer.
    renders, cap = {"pixel": (100, 500), "scaffold": (200, 1500)}[backbone]
    run = backbone_run(load(scene, device), backbone, recipe, renders=renders, cap=cap)
    before, counts = evaluate(run.trainer)["psnr"], [run.trainer.backbone.gaussians]
    metrics = run.finish(lambda _: counts.append(run.trainer.backbone.gaussians))
    assert metrics["psnr"] > before + 4
    assert counts[0] < max(counts) <= cap


@pytest.mark.parametrize("rule", available_rules())
def test_every_rule_trains_anchors_and_networks_together(capture, rule):
    options = ("weights={'near': 2, 'far': 1}",) if rule == "weighted" else ()
    views = 3 if rule == "trimmed_mean" else 2
    recipe = replace(RECIPES["default"], rule=rule, rule_options=options, views_per_step=views)
    run = backbone_run(capture, "scaffold", recipe, renders=18)
    count = run.trainer.backbone.gaussians
    assert gain(run) > 0
    assert run.trainer.backbone.gaussians != count


@pytest.mark.parametrize("scope", ["global", "tensor", "row"])
def test_every_scope_trains(scene, backbone, scope, device):
    recipe = replace(RECIPES["default"], rule="symmetric", scope=scope)
    assert gain(backbone_run(load(scene, device), backbone, recipe, renders=80)) > 2


@pytest.mark.parametrize("stop", [2, 14, 30])
def test_resuming_is_bit_for_bit(capture, backbone, stop, tmp_path):
    whole, first, second = (backbone_run(capture, backbone, "crossgrad") for _ in range(3))
    whole.trainer.train_until(40)
    first.trainer.train_until(stop)
    save_checkpoint(first, tmp_path / "checkpoint.pt")
    load_checkpoint(second, tmp_path / "checkpoint.pt")
    second.trainer.train_until(40)
    assert_same_model(whole, second)


def test_evaluation_diagnostics_and_export_leave_no_trace(capture, backbone):
    quiet = backbone_run(capture, backbone, renders=20)
    watched = backbone_run(capture, backbone, renders=20, evaluations=2, diagnose=True)
    generator = torch.get_rng_state()
    quiet.trainer.train_until(20)
    metrics = watched.finish(lambda renders: renders == 6 and watched.trainer.backbone.export())
    assert_same_model(quiet, watched)
    assert torch.get_rng_state().equal(generator)
    assert set(metrics["conflict_rate"]) == set(watched.trainer.backbone.optimizers)


@pytest.mark.parametrize("kind", [{"points": 0}, {"rgba": True}, {"masks": True}], ids=str)
def test_unusual_scenes_train(tmp_path, backbone, kind, device):
    capture = load(write_scene(tmp_path, **kind), device, background="white")
    assert gain(backbone_run(capture, backbone, renders=80)) > 1


@pytest.mark.parametrize(("cap", "sh_degree"), [(16, 0), (1500, 3)])
def test_the_ply_is_ordinary_3dgs(scene, backbone, cap, sh_degree, tmp_path, device):
    recipe = replace(RECIPES["default"], sh_degree=sh_degree)
    run = backbone_run(load(scene, device), backbone, recipe, renders=20, cap=cap)
    run.trainer.train_until(20)
    write_model(run.trainer, tmp_path)
    ply = read_ply(tmp_path / "splats.ply")
    assert 0 < len(ply) <= cap
    assert {"x", "f_dc_2", "f_rest_44", "opacity", "scale_2", "rot_3"} <= set(ply.dtype.names)
    assert np.isfinite(ply.view("<f4")).all()
