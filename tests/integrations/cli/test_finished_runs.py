"""`eval`, `render` and `train --start-from`, as they are typed."""

import json
import shutil
import socket
import sys
from importlib import util
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from gradsurgery_integrations.cli import main
from gradsurgery_integrations.training import perceptual
from tests.integrations.training.tiny_scene import read_ply, write_scene


def gradsurgery(*arguments):
    return main([*map(str, arguments), "--device", "cpu"])


def train(scene, out, *flags):
    return gradsurgery("train", scene, "--out", out, "--evaluations", 1, *flags)


def metrics_in(run):
    return json.loads((run / "metrics.json").read_text())


def error_line(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("floor"), sizes=((48, 32),))


@pytest.fixture(scope="module")
def run(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert train(scene, out, "--renders", 80, "--max-gaussians", 600) == 0
    return out


def test_eval_agrees_with_the_metrics_and_says_what_lpips_needs(run, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    assert gradsurgery("eval", run, "--json") == 0
    printed, stored = capsys.readouterr(), metrics_in(run)
    scores = json.loads(printed.out)
    for key in ("psnr", "ssim", "gaussians", "regime_mean"):
        assert scores[key] == pytest.approx(stored[key], abs=1e-3)
    for name, group in stored["groups"].items():
        assert scores["groups"][name] == pytest.approx(group, abs=1e-3)
    assert 'pip install ".[lpips]"' in printed.err
    assert gradsurgery("eval", run, "--lpips", "alex") == 1
    assert "lpips extra" in error_line(capsys)


def test_lpips_is_averaged_by_regime_and_names_its_network(run, capsys, monkeypatch):
    class SquaredError:
        def __init__(self, network):
            self.network = network

        def __call__(self, render, photo, mask):
            return float((render - photo).square().mean())

    monkeypatch.setattr(perceptual, "Lpips", SquaredError)
    assert gradsurgery("eval", run, "--json", "--lpips", "alex") == 0
    scores = json.loads(capsys.readouterr().out)
    near = [10 ** (-view["psnr"] / 10) for view in scores["views"] if view["group"] == "near"]
    assert scores["groups"]["near"]["lpips"] == pytest.approx(np.mean(near), rel=1e-3)
    assert scores["lpips_network"] == "alex"
    assert gradsurgery("eval", run) == 0
    assert "LPIPS (vgg)" in capsys.readouterr().out


def test_the_real_lpips_grows_with_noise_and_ignores_masked_pixels():
    if not util.find_spec("torchvision") or not list(Path(torch.hub.get_dir()).glob("*/vgg16-*")):
        pytest.skip("needs the lpips extra, and VGG's weights from an earlier `gradsurgery eval`")
    lpips, photo = perceptual.Lpips("vgg"), torch.linspace(0, 1, 32 * 48 * 3).view(32, 48, 3)
    noise = torch.randn(photo.shape, generator=torch.Generator().manual_seed(0))
    assert 0 == lpips(photo, photo, None) < lpips(photo + noise / 50, photo, None)
    assert lpips(photo + noise / 50, photo, None) < lpips(photo + noise / 5, photo, None)
    mask = torch.arange(48).expand(32, 48) < 20
    assert lpips(photo + noise * ~mask[..., None], photo, mask) == 0


def test_render_writes_a_video_and_keeps_one_that_exists(run, tmp_path, capsys):
    out = tmp_path / "a: b" / "flight.mp4"
    command = ["render", run, "--out", out, "--seconds", 2, "--fps", 6, "--width", 51]
    assert gradsurgery(*command) == 0
    with av.open(f"file:{out}") as video:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    assert frames.shape == (12, 34, 52, 3)
    detail = np.abs(np.diff(frames.astype(float), axis=2)).mean(axis=(1, 2, 3))
    assert detail[0] > 2 * detail[-1] > 0  # the pattern grows as the camera descends

    out.write_text("mine")
    capsys.readouterr()
    assert gradsurgery(*command) == 1
    assert "pass --overwrite" in error_line(capsys)
    assert out.read_text() == "mine"
    assert gradsurgery(*command, "--overwrite", "--cameras", "0[12].png") == 0
    assert [path.stat().st_size > 500 for path in out.parent.iterdir()] == [True]


def test_render_writes_pictures_from_the_cameras_asked_for(run, scene, tmp_path, capsys):
    assert gradsurgery("render", run, "--out", tmp_path) == 0
    for view in metrics_in(run)["views"]:
        assert (tmp_path / Path(view["file"]).name).read_bytes() == (
            run / view["file"]
        ).read_bytes()
    capsys.readouterr()
    assert gradsurgery("render", run, "--out", tmp_path, "--cameras", "all") == 1
    assert "exists" in error_line(capsys)
    assert len(list(tmp_path.iterdir())) == 3

    ply, one = run / "splats.ply", tmp_path / "one.png"
    assert gradsurgery("render", ply, "--out", one, "--cameras", "05.png", "--width", 96) == 0
    poses = ["--cameras", scene / "sparse" / "0", "--width", 96]
    assert gradsurgery("render", ply, "--out", tmp_path / "posed", *poses) == 0
    posed = np.asarray(Image.open(tmp_path / "posed" / "00005_05.png"), float)
    assert posed.shape == (64, 96, 3)
    assert np.abs(posed - np.asarray(Image.open(one))).max() <= 1


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("eval absent", "absent does not exist"),
        ("eval .", "has no splats.ply"),
        ("eval alone.ply", "pass --scene"),
        ("eval cut", "damaged"),
        ("eval {run}/report.html", "web page"),
        ("eval {run} --scene absent", "absent"),
        ("view {run} --port {port}", "port {port} is in use"),
        ("view {run} --port 70000", "port must be"),
        ("render {run} --out a.gif", "FILE.mp4"),
        ("render {run} --out a.png", "holds one picture"),
        ("render {run} --out a.mp4 --seconds 0", "seconds"),
        ("render {run} --out a.mp4 --cameras best", "names no photo such as 00.png"),
        ("render {run} --out a --cameras alone.ply", "alone.ply"),
        ("render {run} --out alone.ply/a.mp4", "is a file"),
        ("train {scene} --out a --view --port {port}", "is in use"),
        ("train {scene} --out a --start-from cut", "has no splats.ply"),
        ("train {scene} --out a --start-from {run} --max-gaussians 20", "over --max-gaussians"),
        ("train {scene} --out a --start-from {run} --backbone scaffold", "cannot start from"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(
    run, scene, tmp_path, monkeypatch, capsys, command, cause
):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(run / "splats.ply", "alone.ply")
    Path("cut").mkdir()
    Path("cut/checkpoint.pt").write_bytes((run / "checkpoint.pt").read_bytes()[:5000])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        names = {"run": run, "scene": scene, "port": taken.getsockname()[1]}
        assert gradsurgery(*(word.format(**names) for word in command.split())) == 1
    assert cause.format(**names) in error_line(capsys)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone.ply", "cut"]


def test_training_goes_on_from_a_run_and_resumes_only_from_the_same(run, scene, tmp_path, capsys):
    flags = ["--renders", 80, "--max-gaussians", 600]
    assert train(scene, tmp_path, *flags, "--start-from", run) == 0
    assert metrics_in(tmp_path)["psnr"] > metrics_in(run)["psnr"] + 0.5
    assert "It started from" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert train(scene, tmp_path, *flags, "--start-from", run, "--resume") == 0
    capsys.readouterr()
    assert train(scene, tmp_path, *flags, "--resume") == 1
    assert "start_from" in error_line(capsys)


def test_a_start_keeps_its_gaussians_and_gains_those_of_new_ground(
    run, scene, tmp_path, monkeypatch
):
    trained = len(read_ply(run / "splats.ply"))
    flags = ["--renders", 2, "--start-from", run / "splats.ply", "--no-backdrop", "--no-fill-gaps"]
    wider = shutil.copytree(scene, tmp_path / "wider")
    with (wider / "sparse/0/points3D.txt").open("a") as points:
        points.writelines(f"{900 + i} {9 + i / 20} 0 0 9 9 9 0.1\n" for i in range(30))
    assert train(wider, tmp_path / "more", *flags) == 0
    assert (read_ply(tmp_path / "more/splats.ply")["x"] > 8.5).sum() >= 30
    # A few old points come back too: those whose Gaussians were pruned.
    assert 30 <= metrics_in(tmp_path / "more")["gaussians"] - trained <= 40

    monkeypatch.setattr("gradsurgery_integrations.training.settings.DEFAULT_CAPS", {"cpu": 100})
    assert train(scene, tmp_path / "same", *flags) == 0
    assert metrics_in(tmp_path / "same")["gaussians"] == trained
    pruning = [metrics_in(tmp_path / out)["settings"]["prune_unused"] for out in ("more", "same")]
    assert pruning == [False, True]


def test_a_start_follows_its_photos_into_new_coordinates(run, tmp_path, caplog):
    scene = write_scene(tmp_path / "scene", sizes=((48, 32),), unit=3.0, origin=11.0)
    model, turn = scene / "sparse" / "0", Rotation.from_rotvec([0.4, -1.0, 0.7])
    images = [line.split() for line in (model / "images.txt").read_text().splitlines() if line]
    for image in images:
        rotation = Rotation.from_quat(np.roll(np.array(image[1:5], float), -1)) * turn.inv()
        image[1:5] = np.roll(rotation.as_quat(), 1)
    points = np.loadtxt(model / "points3D.txt")
    points[:, 1:4] = turn.apply(points[:, 1:4])
    np.savetxt(model / "points3D.txt", points, "%d %f %f %f %d %d %d %f")

    def start_on(images, out):
        lines = (" ".join(map(str, image)) + "\n\n" for image in images)
        (model / "images.txt").write_text("".join(lines))
        assert train(scene, out, "--renders", 2, "--lr-scale", 1e-6, "--start-from", run) == 0

    start_on(images, tmp_path / "turned")
    as_file = metrics_in(run)["plys"]["splats.ply"]["psnr"]
    turned = metrics_in(tmp_path / "turned")["plys"]["splats.ply"]["psnr"]
    assert turned == pytest.approx(as_file, abs=0.3)
    assert "by 18 shared photos" in caplog.text
    assert "too high" not in caplog.text
    start_on(images[1:], tmp_path / "shifted")  # which holds out other views
    assert "trained on 3 of the 3 views" in caplog.text
