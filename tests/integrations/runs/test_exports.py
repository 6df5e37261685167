from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch

from gradsurgery_integrations.city import write_city
from gradsurgery_integrations.losses import psnr
from gradsurgery_integrations.raster import rasterization
from gradsurgery_integrations.runs.exports import write_plys
from gradsurgery_integrations.training.backbones.fitting import plain_model
from gradsurgery_integrations.training.evaluation import render_and_photo, score_model
from gradsurgery_integrations.training.recipes import RECIPES
from tests.integrations.training.tiny_scene import (
    assert_same_model,
    load,
    read_ply,
    short_run,
    write_scene,
)

MARK = b"\ncomment SplatRenderMode: mip\nelement vertex"


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return load(write_scene(tmp_path_factory.mktemp("floor"), unit=30.0, origin=500.0))


def render_ply(path, view, **options):
    """As another program would: from the file and the scene's own camera."""
    ply = read_ply(path)

    def columns(*prefixes):
        names = [name for name in ply.dtype.names if name.startswith(prefixes)]
        return torch.tensor(np.stack([ply[name] for name in names], axis=1))

    harmonics = torch.cat([columns("f_dc")[:, None], columns("f_rest").view(-1, 3, 15).mT], dim=1)
    image, _, _ = rasterization(
        columns("x", "y", "z"),
        columns("rot"),
        columns("scale").exp(),
        columns("opacity").sigmoid()[:, 0],
        harmonics,
        torch.tensor(np.linalg.inv(view.camera_to_world))[None].float(),
        torch.tensor(view.intrinsics)[None].float(),
        view.width,
        view.height,
        near_plane=1.0,
        sh_degree=3,
        packed=False,
        **options,
    )
    return image[0].clamp(0, 1)


def ply_psnr(capture, path, **options):
    return fmean(
        float(psnr(render_ply(path, capture.scene.views[i], **options), capture.photos[i].rgb))
        for i in capture.scored
    )


def test_the_ply_renders_the_same_from_the_scenes_own_cameras(capture, tmp_path):
    run = short_run(capture, replace(RECIPES["vanilla"], sh_degree=2, lr_scale=8))
    metrics = run.finish()
    scores = write_plys(run.trainer, tmp_path)
    image = render_ply(tmp_path / "splats.ply", capture.scene.views[0])
    assert (image - render_and_photo(run.trainer, 0)[0]).abs().mean() < 2e-3
    assert {name: score["psnr"] for name, score in scores.items()} == {
        "splats.ply": metrics["psnr"]
    }
    assert MARK not in (tmp_path / "splats.ply").read_bytes()


def test_an_antialiased_model_gets_a_ply_for_each_filter(capture, tmp_path):
    run = short_run(capture, renders=400)
    metrics = run.finish()
    scores = write_plys(run.trainer, tmp_path)
    stock, antialiased = tmp_path / "splats.ply", tmp_path / "splats_antialiased.ply"
    assert [MARK in path.read_bytes() for path in (stock, antialiased)] == [False, True]
    assert scores[antialiased.name]["with_exposure"]["psnr"] == metrics["psnr"]
    found = ply_psnr(capture, antialiased, rasterize_mode="antialiased", eps2d=0.1)
    assert found == pytest.approx(scores[antialiased.name]["psnr"], abs=0.05)
    assert ply_psnr(capture, stock) == pytest.approx(scores[stock.name]["psnr"], abs=0.05)
    assert ply_psnr(capture, stock) >= ply_psnr(capture, antialiased)


def test_refitting_helps_a_model_with_detail_below_a_pixel(tmp_path):
    write_city(tmp_path, width=40, height=28)
    city = load(tmp_path)
    trainer = short_run(city, renders=600, cap=8000).trainer
    trainer.train_until(600)
    scores = write_plys(trainer, tmp_path)
    stock = replace(trainer.backbone.setup, recipe=RECIPES["vanilla"])
    unchanged = plain_model(trainer.backbone.export(), stock)
    assert scores["splats.ply"]["psnr"] > score_model(city, unchanged)["psnr"] + 1


def test_exporting_leaves_the_model_alone(capture, tmp_path, device):
    exported, untouched = (short_run(load(capture.path, device)) for _ in range(2))
    write_plys(exported.trainer, tmp_path)
    assert_same_model(exported, untouched)


def test_a_zoomed_camera_sees_a_part_of_the_view(capture):
    camera = capture.cameras[0]
    corner = torch.tensor([camera.width, camera.height, 1.0])
    ray = camera.intrinsics[0].inverse() @ corner
    torch.testing.assert_close(camera.zoomed(2, 1, 1).intrinsics[0] @ ray, corner)
    torch.testing.assert_close((camera.zoomed(2, 0, 0).intrinsics[0] @ ray)[:2], 2 * corner[:2])
