"""The recipe for Inria-style trainers, against a loop that takes each gradient by hand."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from gradsurgery import ReconciledOptimizer, reconcile
from gradsurgery_integrations.cameras import AltitudeBalancedSampler
from gradsurgery_integrations.splatting import StepViews, current_optimizer, scale_to_batch
from tests.integrations.repos.small_trainers import (
    Anchors,
    Gaussians,
    MaskedAdam,
    loss_of,
)

STEPS = 10
STATISTICS = ("screen", "radii", "pixels", "chosen")


@pytest.fixture(scope="module")
def cameras(scene):
    return scene.cameras


def labels_of(cameras):
    return [camera.label for camera in cameras]


@torch.no_grad()
def finish_step(model, step, visible):
    """Densification comes between the backward passes and the step."""
    if step % 4 == 3:
        model.densify()
    if step == 5:
        model.reset_opacity()
    model.exposure_optimizer.step()
    model.exposure_optimizer.zero_grad(set_to_none=True)
    if isinstance(model.optimizer, MaskedAdam):
        mask = visible()
        model.optimizer.step(mask, len(mask))
    else:
        model.optimizer.step()
    model.optimizer.zero_grad(set_to_none=True)


def train(model, cameras, restore_at=None, counted=slice(None), **options):
    surgery = ReconciledOptimizer(current_optimizer(model), **options)
    views = StepViews(cameras, labels=labels_of(cameras))
    for step in range(STEPS):
        if step == restore_at:
            model.restore_from_checkpoint()
        model.update_learning_rate(step)
        for _, camera in surgery.grouped(views.draw()):
            rendered = model.render(camera)
            views.keep(rendered)
            loss_of(rendered, camera).backward()
        for view in views.each(*STATISTICS)[counted]:
            model.add_statistics(*view)
        finish_step(model, step, views.visible)
    return model


def train_by_hand(model, cameras, exclude=(), **options):
    sampler = AltitudeBalancedSampler(labels=labels_of(cameras))
    for step in range(STEPS):
        model.update_learning_rate(step)
        groups = [group for group in model.optimizer.param_groups if group["name"] not in exclude]
        parameters = [parameter for group in groups for parameter in group["params"]]
        gradients, masks = [], []
        for camera in (cameras[index] for index in next(sampler).values()):
            rendered = model.render(camera)
            loss_of(rendered, camera).backward()
            model.add_statistics(*(rendered[key] for key in STATISTICS))
            masks.append(rendered["radii"] > 0)
            gradients.append([parameter.grad for parameter in parameters])
            for parameter in parameters:
                parameter.grad = None
        for parameter, gradient in zip(parameters, reconcile(gradients, **options)):
            parameter.grad = gradient
        finish_step(model, step, lambda masks=masks: masks[0] | masks[1])
    return model


def weights_of(model):
    return [model.exposure, *(p for g in model.optimizer.param_groups for p in g["params"])]


def assert_equal(model, expected):
    assert len(model.pull) > 120
    torch.testing.assert_close(weights_of(model), weights_of(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [{"rule": "sum"}, {"rule": "symmetric"}, {"rule": "cagrad"}, {"scope": "row"}],
    ids=str,
)
@pytest.mark.parametrize("kind", [{}, {"adam": MaskedAdam}, {"by_pixels": True}], ids=str)
def test_through_densification_and_an_opacity_reset(scene, cameras, kind, options):
    model = train(Gaussians(scene, **kind), cameras, **options)
    assert_equal(model, train_by_hand(Gaussians(scene, **kind), cameras, **options))
    assert (model.exposure != 1).any()


def test_the_last_views_statistics_alone_would_grow_other_gaussians(scene, cameras):
    last_only = train(Gaussians(scene), cameras, counted=slice(-1, None))
    assert len(last_only.pull) != len(train(Gaussians(scene), cameras).pull)


@pytest.mark.parametrize("restore_at", [0, 6])
@pytest.mark.parametrize("rule", ["symmetric", "gradvac"])
def test_a_restore_that_rebuilds_the_optimizer_changes_nothing(scene, cameras, rule, restore_at):
    restored = train(Gaussians(scene), cameras, restore_at, rule=rule)
    assert_equal(restored, train(Gaussians(scene), cameras, rule=rule))


@pytest.mark.parametrize("options", [{"rule": "symmetric"}, {"rule": "mgda"}, {"scope": "row"}])
def test_anchors_with_decoders_and_an_appearance_left_out(scene, cameras, options):
    options = {"exclude": ["appearance"], **options}
    model = train(Anchors(scene), cameras, **options)
    assert_equal(model, train_by_hand(Anchors(scene), cameras, **options))
    assert model.tensors["opacities"] not in model.optimizer.state


def test_step_sizes_change_only_when_asked_and_survive_a_restore(scene, cameras):
    def settings(model):
        group = model.optimizer.param_groups[-1]
        return [group["lr"], group["eps"], *group["betas"]]

    assert settings(train(Gaussians(scene), cameras)) == [0.01, 1e-15, 0.9, 0.999]
    scaled = Gaussians(scene)
    scale_to_batch(current_optimizer(scaled), 4)
    expected = [0.02, 5e-16, 0.9**4, 0.999**4]
    assert settings(train(scaled, cameras, restore_at=2)) == pytest.approx(
        expected, abs=0, rel=1e-9
    )


def test_aerial_and_street_views_two_to_one_by_label(cameras):
    views = StepViews(cameras, labels=labels_of(cameras), ratio={"aerial": 2, "street": 1})
    drawn = Counter(camera.label for _ in range(30) for camera in views.draw().values())
    assert drawn == {"aerial": 40, "street": 20}


def test_regimes_come_from_the_camera_objects_and_outlast_the_list(scene, cameras):
    stack = list(cameras)
    views = StepViews(stack, points=scene.points.clone().requires_grad_())
    stack.clear()
    for _ in range(20):
        drawn = {name: camera.label for name, camera in views.draw().items()}
        assert drawn == {"near": "street", "far": "aerial"}


def test_the_mask_is_the_union_over_this_step_only(cameras):
    views = StepViews(cameras)
    views.keep({"radii": torch.tensor([1, 1, 1])})
    views.draw()
    views.keep({"radii": torch.tensor([2, 0, 0])}, extra="first")
    views.keep({"radii": torch.tensor([0, 0, 7])}, extra="second")
    assert views.visible().tolist() == [True, False, True]
    assert views.each("extra") == [("first",), ("second",)]


def test_mistakes_are_named(cameras):
    views = StepViews(cameras)
    with pytest.raises(RuntimeError, match="call keep"):
        views.visible()
    views.keep({"radii": torch.ones(3)})
    with pytest.raises(ValueError, match=r"pixels.*radii"):
        views.each("pixels")
    views.keep({"radii": torch.ones(4)})
    with pytest.raises(ValueError, match="different sets of Gaussians"):
        views.visible()
    with pytest.raises(ValueError, match="training_setup"):
        current_optimizer(SimpleNamespace(optimizer=None))
