"""The how-to's own lines, applied to small stock trainers and run."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gradsurgery import reconcile
from gradsurgery_integrations.cameras import AltitudeBalancedSampler
from gradsurgery_integrations.splatting import (
    GsplatDropIn,
    InriaDropIn,
    late_decay,
    short_run_boost,
    with_saved_exposure,
)
from tests.integrations.repos import stock_inria
from tests.integrations.repos.how_to import PAGE, applied, diffs_under, with_arguments
from tests.integrations.repos.stock_inria import Scene, render

TRAIN, RENDER = diffs_under("Inria 3DGS")
each_recipe = pytest.mark.parametrize("recipe", ["default", "crossgrad"])


def source_of(name):
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def loaded(source):
    names = {"__name__": "changed"}
    exec(source, names)
    return SimpleNamespace(**names)


def inria(arguments=""):
    return loaded(applied(with_arguments(TRAIN, arguments), source_of("stock_inria.py")))


def options(**changes):
    stock = {"iterations": 60, "densify_until_iter": 15_000, "densification_interval": 25}
    stock.update(densify_from_iter=10)
    stock.update(sparse_adam=False, checkpoint_at=None, position_lr_max_steps=30_000, render={})
    return SimpleNamespace(**{**stock, **changes})


def darkened(scene):
    """The street's photos, as if from another camera."""
    for camera in [*scene.cameras, scene.held_out]:
        camera.original_image *= 0.6 if camera.label == "street" else 1
    return scene


def error_of(image, camera):
    return (image - camera.original_image).abs().mean().item()


def tensors_of(scene):
    return list(scene.gaussians.tensors.values())


@pytest.mark.parametrize("heading", ["Inria 3DGS", "gsplat", "nerfstudio's splatfacto"])
def test_a_trainer_takes_at_most_ten_lines(heading):
    assert 0 < len(re.findall(r"^\+", "".join(diffs_under(heading)), re.MULTILINE)) <= 10
    assert len(PAGE.read_text(encoding="utf-8").split()) <= 1000


@each_recipe
@pytest.mark.parametrize("sparse_adam", [False, True])
def test_inrias_trains_through_densification(scene, tmp_path, recipe, sparse_adam):
    trained, opt = Scene(scene, tmp_path), options(sparse_adam=sparse_adam)
    before = error_of(render(trained.held_out, trained.gaussians)["render"], trained.held_out)
    inria(f"recipe={recipe!r}").training(trained, opt)
    assert len(tensors_of(trained)[0]) > len(scene.points)
    assert error_of(trained.reported, trained.held_out) < before / 2
    assert opt.densify_until_iter == {"default": 35, "crossgrad": 15_000}[recipe]


def test_the_papers_recipe_is_symmetric_on_a_median_split_at_stock_rates(scene, tmp_path):
    ours, by_hand = Scene(scene, tmp_path), Scene(scene, tmp_path)
    inria("recipe='crossgrad'").training(ours, options(iterations=6))
    sampler = AltitudeBalancedSampler(by_hand.cameras, method="median")
    for _ in range(5):
        pair = [by_hand.cameras[index] for index in next(sampler).values()]
        misses = [render(each, by_hand.gaussians)["render"] - each.original_image for each in pair]
        gradients = [torch.autograd.grad(miss.abs().mean(), tensors_of(by_hand)) for miss in misses]
        for tensor, gradient in zip(tensors_of(by_hand), reconcile(gradients, rule="symmetric")):
            tensor.grad = gradient
        by_hand.gaussians.optimizer.step()
    torch.testing.assert_close(tensors_of(ours), tensors_of(by_hand))


def test_the_default_steps_at_unit_length_and_leaves_the_repos_rates(scene, tmp_path):
    ours, opt = Scene(scene, tmp_path), options(iterations=100)
    dropin = InriaDropIn(ours, render, opt)
    before = [tensor.detach().clone() for tensor in tensors_of(ours)]
    for camera in dropin.views(80, ours.cameras[2]):
        assert camera is ours.cameras[2]
        dropin.render(camera, ours.gaussians)["render"].mean().backward()
    assert sum(tensor.grad.square().sum() for tensor in tensors_of(ours)) == pytest.approx(1)
    ours.gaussians.optimizer.step()
    for group, old in zip(ours.gaussians.optimizer.param_groups, before):
        # Adam's first step is its rate. The positions' decay has hardly begun, nor has their rise.
        boost = short_run_boost(group["name"], 0, steps=100, views=15)
        moved = (group["params"][0] - old).abs().max().item()
        assert moved == pytest.approx(0.01 * boost * late_decay(0.8), rel=1e-3)
        assert group["lr"] == 0.01


def test_a_restored_run_equals_an_unbroken_one_and_stock_opens_its_checkpoint(scene, tmp_path):
    whole, resumed = darkened(Scene(scene, tmp_path)), darkened(Scene(scene, tmp_path))
    inria().training(whole, options(iterations=40, checkpoint_at=20))
    inria().training(resumed, options(iterations=40), tmp_path / "checkpoint")
    torch.testing.assert_close(resumed.reported, whole.reported, rtol=0, atol=0)
    stock_inria.training(resumed, options(iterations=22), tmp_path / "checkpoint")
    assert {group["lr"] for group in resumed.gaussians.optimizer.param_groups} == {0.01}


def test_render_py_shows_a_test_view_at_its_neighbours_exposure(scene, tmp_path):
    def render_py(iteration=-1):
        names = {"render": render, "safe_state": bool}
        names["args"] = SimpleNamespace(quiet=True, model_path=tmp_path, iteration=iteration)
        exec(applied(RENDER, "if True:\n    safe_state(args.quiet)"), names)
        return names["render"]

    trained = darkened(Scene(scene, tmp_path))
    inria().training(trained, options())
    view, model = trained.held_out, trained.gaussians
    torch.testing.assert_close(render_py()(view, model)["render"], trained.reported)
    for camera in (view, copy.copy(trained.cameras[0])):
        plain, shown = (each(camera, model)["render"] for each in (render, render_py(60)))
        assert error_of(shown, camera) < error_of(plain, camera) / 2
    with pytest.raises(FileNotFoundError, match="of iteration 7"):
        render_py(7)
    inria("exposure=False").training(Scene(scene, tmp_path), options())
    assert render_py() is render


def test_inrias_own_exposure_takes_the_place_of_ours(scene, tmp_path):
    trained = darkened(Scene(scene, tmp_path))
    inria().training(trained, options(iterations=20, render={"use_trained_exp": True}))
    plain = render(trained.held_out, trained.gaussians)["render"]
    torch.testing.assert_close(trained.reported, plain.clamp(0, 1))


def test_masked_pixels_do_not_bias_exposure(scene, tmp_path):
    images = []
    for hidden in (0.0, 0.9):
        masked = Scene(scene, tmp_path)
        camera = masked.cameras[0]
        camera.alpha_mask = torch.ones_like(camera.original_image[:1])
        camera.alpha_mask[..., :5], camera.original_image[..., :5] = 0, hidden
        dropin = InriaDropIn(masked, render, options())
        images += [dropin.render(c, masked.gaussians)["render"] for c in dropin.views(9, camera)]
    assert torch.equal(*images)
    assert not torch.allclose(images[0], render(camera, masked.gaussians)["render"], atol=0.01)


def test_scaffolds_loop_gives_each_view_its_own_masks(scene, tmp_path):
    stock = source_of("stock_inria.py").replace(
        "add_densification_stats(viewspace_point_tensor, visibility_filter)", "training_statis()"
    )
    first_part = with_arguments(TRAIN, "recipe='crossgrad'").split("+                for")[0]
    trained = Scene(scene, tmp_path)
    changed = applied(first_part + diffs_under("Its forks")[0], stock)
    loaded(changed).training(trained, options(iterations=5))
    assert trained.gaussians.weight.max() > 5  # more than one view per iteration


def test_bad_arguments_are_named(scene, tmp_path):
    ready = Scene(scene, tmp_path), render
    with pytest.raises(ValueError, match="unknown recipe 'paper'; choose from default, crossgrad"):
        InriaDropIn(*ready, options(), recipe="paper")
    with pytest.raises(ValueError, match=r"\['ratio'\] would go to the sampler"):
        InriaDropIn(*ready, options(), ratio=[2, 1])
    with pytest.raises(ValueError, match="at least one step"):
        InriaDropIn(*ready, options(iterations=0))
    with pytest.raises(FileNotFoundError, match="no saved model"):
        with_saved_exposure(render, tmp_path)
    (tmp_path / "point_cloud/iteration_1").mkdir(parents=True)
    (tmp_path / "point_cloud/iteration_1/photo_exposure.json").write_text('{"version": 1, "tab')
    with pytest.raises(ValueError, match=r"photo_exposure\.json is damaged"):
        with_saved_exposure(render, tmp_path)
    dropin = GsplatDropIn({"all": ready[0].gaussians.optimizer}, scene.cameras, 10)
    with pytest.raises(ValueError, match="expected 1 x H x W x 3"):
        dropin.fitted(torch.ones(4, 4, 3), torch.ones(4, 4, 3), 0)


def gsplat_family(heading, arguments):
    pytest.importorskip("gsplat")
    pytest.importorskip("numba")
    diff = with_arguments(diffs_under(heading)[0], arguments)
    return loaded(applied(diff, source_of("stock_gsplat.py")))


@each_recipe
@pytest.mark.parametrize("adam", ["plain", "sparse", "visible"])
@pytest.mark.filterwarnings("error::UserWarning:torch.optim")
def test_gsplats_trains_and_its_checkpoint_scores_the_same(scene, recipe, adam):
    trainer = gsplat_family("gsplat", f"recipe={recipe!r}, workers=0")
    cfg = SimpleNamespace(max_steps=40, adam=adam, strategy=trainer.short_strategy())
    runner = trainer.Runner(scene, cfg)
    before = runner.eval()
    checkpoint = runner.train()
    assert len(runner.splats["means"]) > len(scene.points)
    assert runner.optimizers["means"].param_groups[0]["lr"] == pytest.approx(0.01 * 0.9**40)
    assert cfg.strategy.refine_stop_iter == {"default": 21, "crossgrad": 15_000}[recipe]
    assert runner.eval() < 0.75 * before
    assert trainer.evaluate(trainer.Runner(scene, cfg), [checkpoint]) == (39, runner.eval())


@each_recipe
def test_splatfactos_steps_do_not_depend_on_the_loss_scale(scene, recipe):
    trainers = gsplat_family("nerfstudio's splatfacto", f"recipe={recipe!r}")
    ends = []
    for enabled in (False, True):
        scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=enabled)
        trainer = trainers.Trainer(scene, 6, scaler)
        for step in range(6):
            trainer.train_iteration(step)
        ends.append(trainer.pipeline.model.gauss_params["means"])
    assert len(trainer.seen) == {"default": 6, "crossgrad": 12}[recipe]
    assert (set(trainer.seen) == {0, 9}) == (recipe == "default")
    assert not torch.allclose(ends[0], scene.points, atol=0.01)
    torch.testing.assert_close(*ends)
