import json
import signal
from dataclasses import replace
from itertools import chain, repeat
from types import SimpleNamespace

import pytest
import torch

from gradsurgery_integrations.runs import folder, results
from gradsurgery_integrations.runs.checkpoint import load_checkpoint, save_checkpoint
from gradsurgery_integrations.runs.exports import render_name
from gradsurgery_integrations.runs.storage import atomic
from gradsurgery_integrations.training.evaluation import evaluate
from gradsurgery_integrations.training.recipes import RECIPES
from tests.integrations.training.tiny_scene import (
    assert_same_model,
    load,
    read_ply,
    short_run,
    write_scene,
)


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return load(write_scene(tmp_path_factory.mktemp("floor"), rgba=True))


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr(results, "run_page", lambda *_: "")


def without_seconds(metrics):
    return [{**point, "seconds": 0} for point in metrics["history"]]


@pytest.mark.parametrize(
    ("changes", "stop", "at"),
    [
        ({}, signal.SIGINT, 14),
        ({"views_per_step": 1}, signal.SIGTERM, 1),
        ({"rule": "gradnorm", "pairing": "active"}, signal.SIGINT, 20),
        ({"rule": "pcgrad", "views_per_step": 3}, signal.SIGINT, 40),
    ],
)
def test_an_interrupted_run_resumes_bit_for_bit(capture, tmp_path, changes, stop, at):
    recipe = replace(RECIPES["default"], **changes)
    unbroken, broken, resumed = (short_run(capture, recipe, evaluations=4) for _ in range(3))
    expected = unbroken.finish()
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        folder.train_to_folder(
            broken, tmp_path, on_step=Once(at, lambda: signal.raise_signal(stop))
        )
    assert broken.trainer.renders == at
    metrics = folder.train_to_folder(resumed, tmp_path, existing="resume")
    assert_same_model(resumed, unbroken)
    assert without_seconds(metrics) == without_seconds(expected)


class Once:
    def __init__(self, renders, action):
        self.renders, self.action = renders, action

    def __call__(self, renders):
        if renders == self.renders:
            self.renders = None
            self.action()


@pytest.mark.parametrize(
    ("save_seconds", "saved_at"),
    [
        pytest.param([0], [6, 12, 18, 24], id="every minute"),
        pytest.param([600, 0], [6, 12, 18, 24], id="one stall"),
        pytest.param([5], [6, 12, 22], id="slow disk"),
    ],
)
def test_a_crash_resumes_from_the_periodic_checkpoint(
    capture, tmp_path, monkeypatch, save_seconds, saved_at
):
    unbroken, broken, resumed = (short_run(capture) for _ in range(3))
    unbroken.finish()
    saves, delays, waited = [], chain(save_seconds, repeat(save_seconds[-1])), []

    def save(run, path):
        save_checkpoint(run, path)
        if run.trainer.renders:
            saves.append(run.trainer.renders)
            waited.append(next(delays))

    clock = SimpleNamespace(monotonic=lambda: 10 * broken.trainer.renders + sum(waited))
    monkeypatch.setattr(folder, "time", clock)
    monkeypatch.setattr(folder, "save_checkpoint", save)
    with pytest.raises(ZeroDivisionError):
        folder.train_to_folder(broken, tmp_path, on_step=Once(30, lambda: 1 / 0))
    assert saves == saved_at
    seen = []
    folder.train_to_folder(resumed, tmp_path, existing="resume", on_step=seen.append)
    assert seen[0] == saved_at[-1] + 1
    assert_same_model(resumed, unbroken)


@pytest.mark.gpu
def test_a_checkpoint_moves_between_devices(capture, tmp_path):
    on_gpu = load(capture.path, "cuda")
    for leg, place in enumerate([on_gpu, on_gpu, capture, on_gpu]):
        run = short_run(place)
        if leg:
            load_checkpoint(run, tmp_path / "run.pt")
        run.trainer.train_until(run.trainer.renders + 6)
        save_checkpoint(run, tmp_path / "run.pt")
    assert run.trainer.renders == 24


def test_resuming_names_what_differs(capture, tmp_path):
    path = tmp_path / "checkpoint.pt"
    save_checkpoint(short_run(capture), path)
    with pytest.raises(ValueError, match="renders was 40, now 50; seed was 0, now 1"):
        load_checkpoint(short_run(capture, renders=50, seed=1), path)
    with pytest.raises(ValueError, match="scene was"):
        load_checkpoint(short_run(load(write_scene(tmp_path / "other", points=200))), path)


def test_an_edited_labels_file_is_a_different_setting(capture, tmp_path):
    def run_with(near):
        rows = (f"{view.name},{int(i >= near)}" for i, view in enumerate(capture.scene.views))
        (tmp_path / "labels.csv").write_text("\n".join(["name,label", *rows]))
        recipe = replace(RECIPES["default"], grouping=str(tmp_path / "labels.csv"))
        return short_run(load(capture.path), recipe)

    save_checkpoint(run_with(near=9), tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match="grouping_labels was"):
        load_checkpoint(run_with(near=5), tmp_path / "checkpoint.pt")


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(TypeError), atomic(path) as file:
        file.writelines([b"new", None])
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_one_broken_gaussian_is_left_out_but_divergence_is_an_error(capture, tmp_path):
    run = short_run(capture, renders=2, diagnose=True)
    opacities = run.trainer.backbone.params["opacities"].data
    opacities[0] = torch.nan
    folder.train_to_folder(run, tmp_path)
    assert len(read_ply(tmp_path / "splats.ply")) == run.trainer.backbone.gaussians - 1
    opacities[:] = torch.nan
    with pytest.raises(ValueError, match="diverged"):
        evaluate(run.trainer)


def test_renders_of_images_with_one_base_name_do_not_collide(tmp_path):
    capture = load(write_scene(tmp_path / "scene", name="{index:02d}/photo.png"))
    folder.train_to_folder(short_run(capture, renders=2), tmp_path / "out")
    views = json.loads((tmp_path / "out" / "metrics.json").read_text())["views"]
    assert {tmp_path / "out" / view["file"] for view in views} == set(tmp_path.glob("out/*/*.png"))
    assert len({view["file"] for view in views}) == 3


@pytest.mark.parametrize("name", ["../../a.jpg", "/etc/a.png", "C:\\a\\b.png", "..", "é" * 300])
def test_render_names_stay_in_their_folder(name):
    file = render_name(3, name)
    assert not set(file.removesuffix(".png")) & set("/\\:.")
    assert len(file.encode()) < 255


def test_tensorboard_gets_every_evaluation(capture, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = short_run(capture, renders=8, evaluations=2, diagnose=True)
    metrics = folder.train_to_folder(run, tmp_path, tensorboard=True)
    log = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in log.Scalars("conflict_rate/means")] == [4, 8]
    assert log.Scalars("psnr/near")[-1].value == pytest.approx(metrics["groups"]["near"]["psnr"])
