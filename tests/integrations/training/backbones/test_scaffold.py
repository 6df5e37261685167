from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradsurgery import reconcile
from gradsurgery_integrations.training.backbones import parts
from gradsurgery_integrations.training.backbones.fitting import plain_model
from gradsurgery_integrations.training.backbones.scaffold import anchors, baking, decoding
from gradsurgery_integrations.training.backbones.scaffold.statistics import in_view
from gradsurgery_integrations.training.evaluation import evaluate
from gradsurgery_integrations.training.recipes import RECIPES
from tests.integrations.training.backbones.backbone_runs import backbone_run
from tests.integrations.training.tiny_scene import load, write_scene


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("floor"))


@pytest.fixture
def trainer(scene, device):
    return backbone_run(load(scene, device), "scaffold", renders=200).trainer


def test_initial_anchors_are_the_distinct_voxels_of_the_points(device):
    points = torch.rand(200, 3, generator=torch.Generator().manual_seed(0)).to(device) - 0.5
    rows, voxel = anchors.initial_anchors(torch.cat([points, points[:50]]), 1000)
    expected = (points / voxel).round().unique(dim=0)
    assert len(rows["anchors"]) == len(expected)
    assert (rows["anchors"] / voxel).round().unique(dim=0).equal(expected)


def grow(device, offsets, gradients, room=100):
    """Grow from one anchor at the origin, in voxels of 16, 4 and 1."""
    ones = torch.ones(1, 32, device=device)
    params = anchors.new_anchors(0 * ones[:, :3], ones[:, 0], 7 * ones)
    params["offsets"][0, : len(offsets), 0] = torch.tensor(offsets)
    values = torch.tensor(gradients + [0.0] * (10 - len(gradients)), device=device)
    grown = anchors.grown_anchors(params, values, 1.0, room)
    assert (grown["features"] == 7).all()
    sizes = grown["scales"][:, 0].exp().round()
    return sorted(zip(grown["anchors"][:, 0].tolist(), sizes.tolist(), strict=True))


def test_anchors_grow_in_empty_voxels_and_finer_for_larger_gradients(device, monkeypatch):
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)  # no random elimination
    assert grow(device, [-37.2], [1e-4]) == []
    assert grow(device, [-37.2], [3e-4]) == [(-32, 16)]
    assert grow(device, [-37.2], [5e-4]) == [(-36, 4), (-32, 16)]
    assert grow(device, [-37.2], [9e-4]) == [(-37, 1), (-36, 4), (-32, 16)]
    assert grow(device, [0.2], [1.0]) == []  # the anchor's own voxel
    assert grow(device, [30.0, 31.0], [3e-4, 5e-5]) == []  # the voxel's mean decides
    assert grow(device, [30.0, 60.0], [2.5e-4, 3e-4], room=1) == [(64, 16)]
    assert grow(device, [], []) == []


def test_transparent_anchors_are_pruned_and_the_rest_keep_their_moments(trainer):
    trainer.train_until(2)
    model = trainer.backbone
    model.statistics.anchor_views[:] = 100
    model.statistics.opacities[:] = 100
    model.statistics.opacities[:3] = 0
    model.statistics.anchor_views[2] = 5  # too few to judge
    features = model.params["features"]
    moments = model.optimizers["features"].state[features]["exp_avg"]
    with torch.no_grad():
        model._refine(views=100)
    assert model.params["features"].equal(features[2:])
    assert (
        model.optimizers["features"].state[model.params["features"]]["exp_avg"].equal(moments[2:])
    )
    assert model.statistics.anchor_views[:2].tolist() == [5, 0]


def test_each_view_of_a_step_adds_its_own_statistics(trainer):
    model, views = trainer.backbone, trainer.capture.train[-2:]
    step, gradients, seen = trainer.schedule.refine_start, 0, 0
    for index in views:
        rendering, loss = trainer.view_loss(index)
        model.watch(rendering, step)
        loss.backward()
        gradients = gradients + parts.screen_gradients(rendering.info)
        seen = seen + parts.drawn(rendering.info).float()
    model.after_step(step)
    assert seen.max() == model.statistics.anchor_views.max() == 2
    assert model.statistics.gradients.view(-1).equal(gradients)
    assert model.statistics.gaussian_views.view(-1).equal(seen)


def test_an_anchor_is_in_view_inside_the_frustum_or_when_a_gaussian_is_drawn(trainer):
    camera = trainer.capture.cameras[0]
    local = [[0, 0, 1], [0, 0, -1], [0.6, 0, 1], [0, -0.4, 1], [0.6, 0, 1]]
    points = camera.position + camera.position.new_tensor(local) @ camera.world_to_camera[0, :3, :3]
    drawn = torch.arange(50, device=points.device) == 49
    assert in_view(points, camera, drawn).tolist() == [True, False, False, False, True]


def test_the_penalty_is_the_volume_of_the_drawn_gaussians(trainer):
    model, camera = trainer.backbone, trainer.capture.cameras[1]
    rendering = model.render(camera)
    gaussians, drawn = decoding.decode(model.params, camera.position), parts.drawn(rendering.info)
    assert 0 < drawn.sum() < len(drawn)
    assert (gaussians.opacities[drawn] > 0).all()
    volume = gaussians.scales[drawn].prod(1).sum()
    assert rendering.penalty.item() == pytest.approx(1e-3 * volume.item(), rel=1e-4)


def test_row_scope_judges_each_anchor_and_leaves_the_networks_whole(scene):
    recipe = replace(RECIPES["crossgrad"], scope="row")
    trainer = backbone_run(load(scene), "scaffold", recipe, cap=300).trainer
    params = {name: trainer.backbone.params[name] for name in trainer.backbone.optimizers}
    generator = torch.Generator().manual_seed(0)
    groups = [
        {name: torch.randn(value.shape, generator=generator) for name, value in params.items()}
        for _ in range(2)
    ]
    for _, group in trainer.optimizer.grouped(groups):
        for name, value in params.items():
            value.grad = group[name].clone()

    def rows(tensors):
        return torch.cat([tensors[name].flatten(1) for name in trainer.backbone.per_row], dim=1)

    expected = [reconcile(pair) for pair in torch.stack([rows(group) for group in groups], dim=1)]
    found = rows({name: value.grad for name, value in params.items()})
    torch.testing.assert_close(found, torch.stack(expected))
    for name in decoding.DECODERS:
        pair = torch.stack([group[name] for group in groups])
        torch.testing.assert_close(params[name].grad, reconcile(pair))


def test_the_baked_gaussians_score_like_the_model(trainer):
    trainer.train_until(200)
    model, live = trainer.backbone, evaluate(trainer)["psnr"]
    trainer.backbone = plain_model(model.export(), model.setup)
    assert live > 15
    assert evaluate(trainer)["psnr"] > live - 1


def test_baking_brings_the_averaged_gaussians_closer_to_the_model_in_held_out_views(trainer):
    def error(splats):
        plain = plain_model(splats, model.setup)
        return sum((plain.render(c).rgb - model.render(c).rgb).square().mean() for c in cameras)

    trainer.train_until(200)
    model, cameras = trainer.backbone, [trainer.capture.cameras[i] for i in trainer.capture.scored]
    averaged = baking._averaged(model._detached(), model.setup.cameras, 3)
    assert error(model.export()) < error(averaged)


def test_a_model_that_switched_everything_off_survives(trainer):
    trainer.backbone.params["opacity_mlp"].data[-10:] = -100
    trainer.train_until(120)
    assert trainer.backbone.gaussians > 0
    assert len(trainer.backbone.export()["means"]) == 0


def test_decoding_and_statistics_never_read_a_value_on_the_host(trainer):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    calls, camera = [], trainer.capture.cameras[0]
    rendering, loss = trainer.view_loss(0)
    trainer.backbone.watch(rendering, trainer.schedule.refine_start)
    loss.backward()
    with Recorder():
        trainer.backbone.after_step(trainer.schedule.refine_start)
        gaussians = decoding.decode(trainer.backbone.params, camera.position)
        sum(part.sum() for part in gaussians).backward()
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert trainer.backbone.statistics.gaussian_views.any()
    assert [call for call in calls if waiting & set(call.tags)] == []


def test_each_gaussian_is_decoded_from_its_own_anchor(trainer):
    trainer.train_until(10)
    params, eye = trainer.backbone.params, trainer.capture.cameras[0].position
    anchor, slot = 5, 3
    ray = params["anchors"][anchor] - eye
    inputs = torch.cat([params["features"][anchor], ray / ray.norm(), ray.norm().log1p()[None]])

    def outputs(name):
        (weight, bias), *heads = decoding._layers(name, params[name])
        return [(w @ (weight @ inputs + bias).relu() + b).view(10, -1)[slot] for w, b in heads]

    (opacity,), (color,), (size, quat) = map(outputs, decoding.DECODERS)
    offset = params["offsets"][anchor, slot] * params["offset_scales"][anchor].exp()
    scale = size.sigmoid() * params["scales"][anchor].exp()
    mean = params["anchors"][anchor] + offset
    expected = [mean, quat, scale, opacity[0].tanh().relu(), color.sigmoid()]
    found = [part[10 * anchor + slot] for part in decoding.decode(params, eye)]
    torch.testing.assert_close(found, expected)
