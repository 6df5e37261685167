"""The files of a model, read and rendered as another program would."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from gradsurgery_integrations.city import write_city
from gradsurgery_integrations.cli import main
from gradsurgery_integrations.losses import psnr
from gradsurgery_integrations.raster import rasterization
from gradsurgery_integrations.runs import results
from gradsurgery_integrations.runs.exports import write_model
from gradsurgery_integrations.runs.folder import train_to_folder
from gradsurgery_integrations.runs.sharing.encoding import encode_ply, encode_spz
from gradsurgery_integrations.runs.sharing.placement import place
from gradsurgery_integrations.runs.sharing.refitting import refit
from gradsurgery_integrations.scenes import load_scene
from gradsurgery_integrations.training.backbones.fitting import plain_model
from gradsurgery_integrations.training.evaluation import score_model
from gradsurgery_integrations.training.recipes import RECIPES
from tests.integrations.training.tiny_scene import (
    assert_same_model,
    load,
    read_ply,
    short_run,
    write_scene,
)

MARK = b"\ncomment SplatRenderMode: mip\nelement vertex"
MIP = {"rasterize_mode": "antialiased", "eps2d": 0.1}


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return load(write_scene(tmp_path_factory.mktemp("floor"), unit=30.0, origin=500.0))


@pytest.fixture(scope="module")
def finished(capture, tmp_path_factory):
    out, run = tmp_path_factory.mktemp("run"), short_run(capture, renders=100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(results, "run_page", lambda *_: "")
        train_to_folder(run, out)
    return out


def ply_gaussians(path):
    ply = read_ply(path)

    def columns(*prefixes):
        names = [name for name in ply.dtype.names if name.startswith(prefixes)]
        return torch.tensor(np.stack([ply[name] for name in names], axis=1))

    harmonics = torch.cat([columns("f_dc")[:, None], columns("f_rest").view(-1, 3, 15).mT], dim=1)
    opacities = columns("opacity").sigmoid()[:, 0]
    return columns("x", "y", "z"), columns("rot"), columns("scale").exp(), opacities, harmonics


def spz_gaussians(content):
    data = gzip.decompress(content)
    magic, version, count = np.frombuffer(data, "<u4", 3)
    assert (magic, version) == (0x5053474E, 3)
    ends = np.cumsum([9, 1, 3, 3, 4]) * count
    xyz, alpha, color, scale, words, higher = np.split(np.frombuffer(data[16:], np.uint8), ends)
    means = [int.from_bytes(each.tobytes(), "little", signed=True) for each in xyz.reshape(-1, 3)]
    quats = []
    for word in words.view("<u4").tolist():
        fields = [word >> shift & 1023 for shift in (20, 10, 0)]
        xyzw = [(-1) ** (field >> 9) * (field & 511) / 511 / 2**0.5 for field in fields]
        xyzw.insert(word >> 30, (1 - np.dot(xyzw, xyzw)) ** 0.5)
        quats.append(np.roll(xyzw, 1))
    higher = (higher / 128 - 1).reshape(count, (data[12] + 1) ** 2 - 1, 3)
    harmonics = np.hstack([(color.reshape(-1, 1, 3) / 255 - 0.5) / 0.15, higher])
    means, scales = np.reshape(means, (-1, 3)) / 2 ** data[13], np.exp(scale / 16 - 10)
    parts = means, np.array(quats), scales.reshape(-1, 3), alpha / 255, harmonics
    return [torch.tensor(part).float() for part in parts]


def render(gaussians, view, matrix=None, **options):
    """From the scene's own camera, moved by the similarity `matrix`."""
    pose = view.camera_to_world if matrix is None else matrix @ view.camera_to_world
    scale = np.linalg.norm(pose[:3, 0])
    viewmat = torch.tensor(np.linalg.inv(pose / [scale, scale, scale, 1]))[None].float()
    lens = torch.tensor(view.intrinsics)[None].float(), view.width, view.height
    options |= {"near_plane": scale, "sh_degree": 3, "packed": False}
    return rasterization(*gaussians, viewmat, *lens, **options)[0][0].clamp(0, 1)


def ply_psnr(capture, path, **options):
    gaussians, views = ply_gaussians(path), capture.scene.views
    images = {index: render(gaussians, views[index], **options) for index in capture.scored}
    return np.mean([psnr(image, capture.photos[index].rgb) for index, image in images.items()])


def export(capture, model, out, *flags):
    return main(["export", str(model), "--scene", str(capture.path), "--out", str(out), *flags])


def test_a_classic_model_is_not_flagged_and_scores_as_trained(capture, tmp_path):
    run = short_run(capture, replace(RECIPES["vanilla"], sh_degree=2, lr_scale=8))
    metrics = run.finish()
    assert write_model(run.trainer, tmp_path)["plys"]["splats.ply"]["psnr"] == metrics["psnr"]
    assert ply_psnr(capture, tmp_path / "splats.ply") == pytest.approx(metrics["psnr"], abs=0.05)
    assert MARK not in (tmp_path / "splats.ply").read_bytes()
    assert gzip.decompress((tmp_path / "splats.spz").read_bytes())[12:15:2] == b"\2\0"


def test_the_one_ply_is_the_trained_model_and_both_files_are_flagged(capture, finished):
    metrics, ply = json.loads((finished / "metrics.json").read_text()), finished / "splats.ply"
    assert list(finished.glob("*.ply")) == [ply]
    assert MARK in ply.read_bytes()
    assert gzip.decompress((finished / "splats.spz").read_bytes())[14] == 1
    scores = metrics["plys"]["splats.ply"]
    assert scores["with_exposure"]["psnr"] == metrics["psnr"]
    assert ply_psnr(capture, ply, **MIP) == pytest.approx(scores["psnr"], abs=0.05)


def test_the_spz_is_the_ply_under_the_stated_matrix_with_y_up(capture, finished, tmp_path):
    matrix = np.array(json.loads((finished / "ply_to_spz.json").read_text())["matrix"])
    spz = spz_gaussians((finished / "splats.spz").read_bytes())
    up = matrix[:3, 2] / np.linalg.norm(matrix[:3, 2])  # the floor's normal is the scene's z
    assert up == pytest.approx([0, 1, 0], abs=0.02)
    assert spz[0].median(dim=0).values[::2].abs().max() < 0.3
    assert export(capture, finished, tmp_path / "cropped.ply", "--no-sky") == 0
    view, ply = capture.scene.views[0], ply_gaussians(tmp_path / "cropped.ply")
    assert psnr(render(spz, view, matrix, **MIP), render(ply, view, **MIP)) > 33


def test_an_upright_ply_has_y_down_and_shows_the_same_colours(capture, tmp_path, capsys):
    trainer = short_run(capture).trainer
    trainer.train_until(40)
    trainer.backbone.params["shN"].data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    write_model(trainer, tmp_path)
    assert export(capture, tmp_path / "splats.ply", tmp_path / "up.ply", "--upright") == 0
    matrix = np.array(json.loads(capsys.readouterr().out.rpartition(": ")[2]))
    assert matrix[1, 2] < -0.99 * np.linalg.norm(matrix[:3, 2])
    before, after = (ply_gaussians(tmp_path / name) for name in ("splats.ply", "up.ply"))
    for view in capture.scene.views[::6]:
        assert psnr(render(after, view, matrix), render(before, view)) > 50


def test_cameras_json_is_a_scene_with_the_same_cameras(capture, finished):
    views = load_scene(finished / "cameras.json", with_images=False).views
    for found, view in zip(views, capture.scene.views, strict=True):
        assert (found.name, found.width, found.height) == (view.name, view.width, view.height)
        np.testing.assert_allclose(found.camera_to_world, view.camera_to_world, atol=1e-9)
        np.testing.assert_allclose(found.intrinsics, view.intrinsics)


def test_the_subject_is_without_the_backdrop_strays_and_sky(tmp_path):
    capture = load(write_scene(tmp_path, heights=(1.0,) * 12))
    floor = np.c_[np.random.default_rng(0).uniform(-2, 2, (500, 2)), np.zeros(500)]
    others = [[40, 0, 20], [0, -9, 0], [0, 0, 2]]
    assert place(np.vstack([floor, others]), capture).subject.tolist() == [True] * 500 + [False] * 3


@pytest.mark.parametrize("spread", [0.01, 0.3])
def test_an_spz_is_a_sixth_of_the_ply_and_as_fine_as_that_allows(spread):
    shapes = {"means": [3], "scales": [3], "quats": [4], "opacities": [], "sh0": [1, 3]}
    draws = torch.Generator().manual_seed(0)
    splats = {name: torch.randn(2000, *shape, generator=draws) for name, shape in shapes.items()}
    splats["shN"] = spread * torch.randn(2000, 15, 3, generator=draws)
    splats["means"] *= 1000
    content = encode_spz(splats, antialiased=False)
    assert 6 * len(content) <= len(encode_ply(splats, antialiased=False))
    means, quats, scales, _, harmonics = spz_gaussians(content)
    assert (means - splats["means"]).abs().max() < 1e-3
    assert torch.cosine_similarity(quats, splats["quats"]).abs().min() > 0.9999
    assert (scales.log() - splats["scales"]).abs().max() < 0.032
    assert (harmonics[:, 1:] - splats["shN"]).abs().mean() < spread


def test_export_writes_by_default_what_train_wrote(capture, finished, tmp_path):
    for name in ("splats.ply", "splats.spz"):
        assert export(capture, finished, tmp_path / name) == 0
        assert (tmp_path / name).read_bytes() == (finished / name).read_bytes()
    assert export(capture, finished, tmp_path / "whole.SPZ", "--sky", "--no-upright") == 0
    whole = spz_gaussians((tmp_path / "whole.SPZ").read_bytes())[0]
    torch.testing.assert_close(whole, ply_gaussians(finished / "splats.ply")[0], atol=1e-2, rtol=0)
    assert export(capture, finished, tmp_path / "refitted.ply", "--refit", "--no-sky") == 0
    assert MARK not in (tmp_path / "refitted.ply").read_bytes()
    assert len(read_ply(tmp_path / "refitted.ply")) < len(whole)


def test_export_refuses_bad_input_in_one_line(capture, finished, tmp_path, capsys):
    taken, new = tmp_path / "taken.spz", tmp_path / "new.spz"
    taken.write_text("mine")
    (tmp_path / "folder.ply").mkdir()
    (tmp_path / "cut.ply").write_bytes((finished / "splats.ply").read_bytes()[:5000])
    for model, out, cause in [
        (finished, taken, "pass --overwrite"),
        (finished, tmp_path / "new.splat", "must end in .ply or .spz"),
        (finished, tmp_path / "folder.ply", "is a folder"),
        (finished, taken / "new.ply", "is a file"),
        (tmp_path / "missing", new, "does not exist"),
        (tmp_path / "cut.ply", new, "truncated"),
        (taken, new, "not a PLY"),
    ]:
        assert export(capture, model, out) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
    assert (taken.read_text(), new.exists()) == ("mine", False)
    assert export(capture, finished, taken, "--overwrite") == 0
    assert taken.read_bytes() == (finished / "splats.spz").read_bytes()


def test_refitting_helps_a_model_with_detail_below_a_pixel(tmp_path):
    write_city(tmp_path, width=40, height=28)
    city = load(tmp_path)
    trainer = short_run(city, renders=600, cap=8000).trainer
    trainer.train_until(600)
    stock = replace(trainer.backbone.setup, recipe=RECIPES["vanilla"])
    unchanged = plain_model(trainer.backbone.export(), stock)
    assert score_model(city, refit(trainer))["psnr"] > score_model(city, unchanged)["psnr"] + 1


def test_exporting_leaves_the_model_alone(capture, tmp_path, device):
    exported, untouched = (short_run(load(capture.path, device)) for _ in range(2))
    write_model(exported.trainer, tmp_path)
    assert_same_model(exported, untouched)


def test_a_model_without_gaussians_is_refused(capture, tmp_path):
    trainer = short_run(capture).trainer
    trainer.backbone.params["opacities"].data[:] = torch.nan
    with pytest.raises(ValueError, match="no visible Gaussian"):
        write_model(trainer, tmp_path)


def test_a_zoomed_camera_sees_a_part_of_the_view(capture):
    camera = capture.cameras[0]
    corner = torch.tensor([camera.width, camera.height, 1.0])
    ray = camera.intrinsics[0].inverse() @ corner
    torch.testing.assert_close(camera.zoomed(2, 1, 1).intrinsics[0] @ ray, corner)
    torch.testing.assert_close((camera.zoomed(2, 0, 0).intrinsics[0] @ ray)[:2], 2 * corner[:2])
