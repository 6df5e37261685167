import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from gradsurgery import available_rules
from gradsurgery_integrations.training.evaluation import evaluate
from gradsurgery_integrations.training.recipes import RECIPES
from gradsurgery_integrations.training.recipes.schedule import Schedule
from tests.integrations.training.tiny_scene import assert_same_model, load, short_run, write_scene


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("floor"))


@pytest.fixture(scope="module")
def capture(scene):
    return load(scene)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_learns_within_its_budget_and_cap(scene, recipe, device):
    run = short_run(load(scene, device), recipe, renders=121, cap=400)
    before = evaluate(run.trainer)["psnr"]
    counts = []
    metrics = run.finish(lambda _: counts.append(run.trainer.backbone.gaussians))
    assert metrics["psnr"] > before + 4
    assert metrics["renders"] == 121
    assert 300 < max(counts) <= 400
    assert {name: group["views"] for name, group in metrics["groups"].items()} == {
        "near": 2,
        "far": 1,
    }


@pytest.mark.parametrize("rule", available_rules())
def test_every_rule_trains_through_densification(capture, rule):
    options = ("weights={'near': 2, 'far': 1}",) if rule == "weighted" else ()
    recipe = replace(RECIPES["default"], rule=rule, rule_options=options)
    run = short_run(capture, recipe, renders=12)
    before = evaluate(run.trainer)["psnr"]
    run.trainer.train_until(12)
    assert run.trainer.backbone.gaussians != 300
    assert evaluate(run.trainer)["psnr"] > before


def test_evaluation_and_diagnostics_leave_no_trace(tmp_path):
    capture = load(write_scene(tmp_path, rgba=True))  # RGBA draws random backgrounds
    recipe = replace(RECIPES["crossgrad"], rule="gradvac", pairing="active")
    quiet, watched = (
        short_run(capture, recipe),
        short_run(capture, recipe, evaluations=5, diagnose=True),
    )
    generator = torch.get_rng_state()
    quiet.trainer.train_until(40)
    metrics = watched.finish()
    assert_same_model(quiet, watched)
    assert torch.get_rng_state().equal(generator)
    assert [point["renders"] for point in metrics["history"]] == [8, 16, 24, 32, 40]
    assert set(metrics["conflict_rate"]) == set(watched.trainer.backbone.optimizers)
    assert 0 <= metrics["variance"]["between_share"] <= 1


def test_seconds_count_training_steps_only(capture, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(
        "gradsurgery_integrations.training.trainer.Trainer._clock", lambda _: now[0]
    )
    run = short_run(capture, renders=10, evaluations=2, diagnose=True)
    render = run.trainer.backbone.render

    def slow_render(camera, **options):
        now[0] += 1
        return render(camera, **options)

    run.trainer.backbone.render = slow_render
    assert run.finish()["seconds"] == 10 < now[0]


def test_the_seed_changes_the_result(capture):
    first, second = (short_run(capture, renders=10, seed=seed).finish() for seed in (0, 1))
    assert first["psnr"] != second["psnr"]


@pytest.mark.parametrize(
    "kind",
    [
        {"rgba": True},
        {"masks": True},
        {"points": 0},
        {"points": 2000},
        {"sizes": ((24, 16), (17, 30))},
        {"heights": (3.0,) * 3},
    ],
    ids=lambda kind: "-".join(f"{key}={value}" for key, value in kind.items()),
)
def test_unusual_scenes_train(tmp_path, kind, device):
    capture = load(write_scene(tmp_path, **kind), device, background="white")
    run = short_run(capture, renders=60, diagnose=True)
    before = evaluate(run.trainer)["psnr"]
    assert run.finish()["psnr"] > before + 1
    assert run.trainer.backbone.gaussians <= 600


def test_masked_pixels_are_neither_learnt_nor_scored(tmp_path):
    captures = [load(write_scene(tmp_path / name, masks=True)) for name in "ab"]
    for path in tmp_path.glob("b/images/*"):
        pixels = np.array(Image.open(path))
        pixels[:, :6] = 255
        Image.fromarray(pixels).save(path)
    first, second = (short_run(capture, renders=10).finish() for capture in captures)
    assert (first["psnr"], first["ssim"]) == (second["psnr"], second["ssim"])


def test_a_view_that_sees_nothing_does_not_stop_training(capture):
    run = short_run(capture, "crossgrad", renders=20)
    run.trainer.backbone.params["means"].data[:, 2] += 100
    assert np.isfinite(run.finish()["psnr"])


def test_validation_views_come_from_the_training_views_of_every_regime(scene, capture):
    tuning = load(scene, validation=True)
    assert sorted(tuning.train + tuning.scored) == capture.train
    assert list(tuning.by_regime(tuning.scored)) == ["near", "far"]


@pytest.mark.parametrize("name", ["vanilla", "two_view", "crossgrad"])
def test_stock_recipes_keep_the_settings_of_3dgs(capture, name):
    trainer = short_run(capture, name).trainer
    assert torch.allclose(trainer.backbone.params["opacities"].sigmoid(), torch.tensor(0.1))
    trainer.train_until(1)
    groups = {key: adam.param_groups[0] for key, adam in trainer.backbone.optimizers.items()}
    rates = [groups[key]["lr"] for key in ("means", "scales", "quats", "opacities", "sh0", "shN")]
    assert rates == pytest.approx([1.6e-4, 5e-3, 1e-3, 5e-2, 2.5e-3, 1.25e-4])
    assert {(*group["betas"], group["eps"]) for group in groups.values()} == {(0.9, 0.999, 1e-15)}


def test_the_default_starts_sharper_and_steps_further(capture):
    unseeded = replace(RECIPES["default"], backdrop=False, fill_gaps=False)
    ours, stock = (short_run(capture, recipe).trainer for recipe in (unseeded, "vanilla"))
    sizes = [trainer.backbone.params["scales"].exp() for trainer in (ours, stock)]
    positions = torch.stack([capture.cameras[index].position for index in capture.train])
    widest = 0.03 * torch.cdist(ours.backbone.params["means"], positions).amin(1, keepdim=True)
    assert 0 < (widest < 0.4 * sizes[1]).float().mean() < 1
    torch.testing.assert_close(sizes[0], torch.minimum(0.4 * sizes[1], widest))
    assert torch.allclose(ours.backbone.params["opacities"].sigmoid(), torch.tensor(0.3))
    ours.train_until(1)
    assert ours.backbone.optimizers["scales"].param_groups[0]["lr"] == pytest.approx(8 * 5e-3)


@pytest.mark.parametrize("cap", [16, 300, 5000])
def test_extra_seeds_take_at_most_a_quarter_of_the_cap(scene, cap, device):
    recipe = replace(RECIPES["default"], fill_gaps=True)
    backbone = short_run(load(scene, device), recipe, cap=cap).trainer.backbone
    extra = sum(len(seeds.points) for seeds in backbone.setup.extra_seeds)
    assert 0 < extra <= cap // 4
    assert backbone.gaussians == min(cap, 300 + extra)


def test_the_backdrop_cannot_grow_around_the_cameras(capture):
    trainer = short_run(capture, replace(RECIPES["default"], size_limit=False), cap=5000).trainer
    params = trainer.backbone.params
    distant = params["means"].norm(dim=1) > 3
    params["scales"].data[distant] = 3.0
    trainer.train_until(1)
    widths = params["scales"].exp().amax(dim=1) / params["means"].norm(dim=1)
    assert widths[distant].max().item() == pytest.approx(0.2)


def test_seeds_come_from_training_photos_only(tmp_path, capture):
    spoiled = load(write_scene(tmp_path))
    for index in spoiled.scored:
        Image.new("RGB", (24, 16)).save(spoiled.scene.sources[index].image.path)
    assert_same_model(short_run(capture), short_run(spoiled))


def test_dropout_changes_training_but_not_scoring(capture):
    recipes = [replace(RECIPES["default"], few_view_dropout=on) for on in (True, False)]
    trainers = [short_run(capture, recipe).trainer for recipe in recipes]
    assert evaluate(trainers[0]) == evaluate(trainers[1])
    for trainer in trainers:
        trainer.train_until(2)
    assert evaluate(trainers[0])["psnr"] != evaluate(trainers[1])["psnr"]


@pytest.mark.parametrize(("name", "kept"), [("default", True), ("vanilla", False)])
def test_only_the_default_keeps_a_sky_after_the_first_reset(capture, name, kept):
    trainer = short_run(capture, name, renders=30_000).trainer
    trainer.backbone.params["scales"].data[0] = 0.0  # as large as the scene
    trainer.steps = trainer.schedule.reset_every + trainer.schedule.refine_every
    trainer.train_until(1)
    assert (trainer.backbone.params["scales"].exp().max() > 0.1) == kept


def test_schedules_are_stock_at_the_stock_number_of_steps():
    for schedule in (Schedule(30_000, 1), Schedule(60_000, 2)):
        refinement = schedule.refine_start, schedule.refine_every, schedule.refine_stop
        assert (schedule.steps, *refinement, schedule.reset_every) == (
            30_000,
            500,
            100,
            15_000,
            3000,
        )
        assert [schedule.sh_degree(step) for step in (999, 1000, 3000)] == [0, 1, 3]
    short = Schedule(2000, 2)
    assert (short.refine_every, short.refine_stop) == (50, 500)
    assert short.reset_every > short.refine_stop


@pytest.mark.gpu
def test_only_the_rasterizer_waits_for_the_gpu(scene):
    run = short_run(load(scene, "cuda"), "crossgrad", renders=30_000)
    run.warm_up()
    run.trainer.train_until(4)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.trainer._step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = [warning.filename for warning in caught if "synchronizing" in str(warning.message)]
    assert [file for file in waits if "gradsurgery" in file and "gsplat" not in file] == []
