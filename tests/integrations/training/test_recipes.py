from dataclasses import replace

import pytest
import torch

from gradsurgery_integrations.training.backbones.contribution import ContributionPruning
from gradsurgery_integrations.training.recipes import RECIPES
from gradsurgery_integrations.training.recipes.schedule import Schedule
from tests.integrations.training.tiny_scene import load, short_run, write_scene


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return load(write_scene(tmp_path_factory.mktemp("floor")))


@pytest.mark.parametrize(
    ("changes", "views", "pairing"),
    [
        ({}, 1, "random"),
        ({"lr_scale": 2.0}, 1, "random"),
        ({"rule": "mgda"}, 2, "balanced"),
        ({"rule": "sum"}, 2, "balanced"),
        ({"scope": "row"}, 2, "balanced"),
        ({"grouping": "median"}, 2, "balanced"),
        ({"pairing": "random"}, 2, "random"),
        ({"views_per_step": 2}, 2, "balanced"),
        ({"views_per_step": 1, "pairing": "balanced"}, 1, "balanced"),
        ({"views_per_step": 1, "ratio": (2, 1)}, 1, "balanced"),
    ],
)
def test_the_default_takes_a_second_view_when_asked_for_what_needs_one(
    capture, changes, views, pairing
):
    run = short_run(capture, replace(RECIPES["default"], **changes))
    assert len(next(run.trainer.sampler)) == run.identity["views_per_step"] == views
    assert run.trainer.sampler.pairing == run.identity["pairing"] == pairing


@pytest.mark.parametrize(
    ("recipe", "renders", "step", "share"),
    [
        ("vanilla", 2000, 1500, 0.05),
        ("vanilla", 60_000, 45_000, 1.0),
        ("crossgrad", 60_000, 15_000, 0.5),
    ],
)
def test_stock_position_rates_decay_over_30000_steps_in_any_run(
    capture, recipe, renders, step, share
):
    trainer = short_run(capture, recipe, renders=renders).trainer
    trainer.steps = step
    trainer.train_until(1)
    rate = trainer.backbone.optimizers["means"].param_groups[0]["lr"]
    assert rate == pytest.approx(1.6e-4 * 0.01**share)


def test_adam_is_given_a_gradient_of_length_one(capture):
    trainer = short_run(capture, renders=3000).trainer
    trainer.train_until(1)
    moments = [state["exp_avg"].flatten() for state in moments_of(trainer)]
    assert torch.cat(moments).norm().item() == pytest.approx(1 - 0.8, rel=1e-4)


def moments_of(trainer):
    return [s for each in trainer.backbone.optimizers.values() for s in each.state.values()]


def test_pruning_keeps_what_one_view_of_many_shows():
    views, count = 2000, 100
    params = {"sh0": torch.nn.Parameter(torch.zeros(count, 1, 3))}
    optimizers = {"sh0": torch.optim.Adam(params.values(), betas=(0.8, 0.99))}
    pruning, sums = ContributionPruning(Schedule(6000, 1), views), {"id": torch.arange(count)}
    for step in range(views + 1):
        gradient = torch.ones(count, 1, 3)
        gradient[:5] = 1e-3  # hidden behind others
        gradient[5:10] = float(step == 3)  # long forgotten by Adam
        params["sh0"].grad = gradient
        optimizers["sh0"].step()
        pruning.after_step(params, optimizers, sums, step)
    assert sums["id"].tolist() == list(range(5, count))
    assert len(params["sh0"]) == count - 5
