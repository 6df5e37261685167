"""Exposure in the trainer: what it gains, and what it must not touch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from gradsurgery_integrations.training.evaluation import render_and_photo, score_model
from gradsurgery_integrations.training.recipes import RECIPES
from tests.integrations.training.tiny_scene import load, short_run, write_scene

WITHOUT = replace(RECIPES["default"], exposure=False)


def with_gains(folder, gains, **options):
    write_scene(folder, **options)
    for index, gain in gains.items():
        path = folder / "images" / f"{index:02d}.png"
        pixels = np.array(Image.open(path))
        pixels[..., :3] = (pixels[..., :3] * gain).clip(0, 255).round()
        Image.fromarray(pixels).save(path)
    return folder


def test_only_the_default_has_it():
    assert [name for name, recipe in RECIPES.items() if recipe.exposure] == ["default"]


def test_test_views_of_a_darker_camera_get_its_exposure(tmp_path, device):
    capture = load(with_gains(tmp_path, dict.fromkeys(range(9), 0.6)), device)
    recipes = (replace(recipe, sh_degree=0) for recipe in (RECIPES["default"], WITHOUT))
    ours, plain = (short_run(capture, recipe, renders=300).finish() for recipe in recipes)
    assert ours["regime_mean"]["psnr"] > plain["regime_mean"]["psnr"] + 2
    gains = {view["group"]: np.mean(view["gain"]) for view in ours["views"]}
    assert gains["near"] < 0.95 < 1.05 < gains["far"]


def test_random_gains_stay_out_of_the_model(tmp_path):
    trained = [index for index in range(18) if index % 8]
    gains = dict(zip(trained, [0.75, 1 / 0.75, 1] * 5, strict=True))
    capture = load(with_gains(tmp_path, gains))
    # With so few Gaussians the size limit costs 2 dB, which would hide what exposure gains.
    recipes = [replace(recipe, size_limit=False) for recipe in (RECIPES["default"], WITHOUT)]
    runs = [short_run(capture, recipe, renders=300) for recipe in recipes]
    for run in runs:
        run.finish()
    ours, plain = (score_model(capture, run.trainer.backbone)["psnr"] for run in runs)
    assert ours > plain + 1


def test_a_test_views_pixels_do_not_reach_its_render(tmp_path):
    renders = []
    for gain in (1.0, 0.3):
        gains = {**dict.fromkeys(range(9), 0.7), 8: gain}
        run = short_run(load(with_gains(tmp_path / str(gain), gains)))
        run.finish()
        assert run.trainer.correction(8).any()
        renders.append(render_and_photo(run.trainer, 8)[0])
    assert renders[0].equal(renders[1])


def test_the_background_of_transparent_photos_keeps_its_colour(tmp_path):
    scene = with_gains(tmp_path, dict.fromkeys(range(9), 0.6), rgba=True)
    trainer = short_run(load(scene, background="white")).trainer
    trainer.train_until(40)
    trainer.backbone.params["opacities"].data.fill_(-20)
    index = next(i for i in range(9) if trainer.capture.photos[i].alpha is not None)
    assert trainer.expose(torch.ones(1, 1, 3), index).max() < 0.95
    assert render_and_photo(trainer, index)[0].min().item() == pytest.approx(1)
