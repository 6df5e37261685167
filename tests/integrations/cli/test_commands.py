import json
import subprocess
import sys

import pytest
from PIL import Image

from gradsurgery_integrations.cli import COMMANDS, main
from tests.integrations.training.tiny_scene import read_ply, write_scene


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("floor"))


def train(scene, out, flags=""):
    common = ["--renders", "4", "--evaluations", "1", "--device", "cpu"]
    return main(["train", str(scene), "--out", str(out), *common, *flags.split()])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def error_line(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_train_writes_its_outputs_and_keeps_them(scene, tmp_path, capsys):
    flags = "--recipe crossgrad --rule cagrad --rule-options c=0.3 --scope row --antialiased"
    assert train(scene, tmp_path, flags) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert {"psnr", "ssim", "groups", "renders", "gaussians", "seconds"} <= set(metrics)
    expected = {"rule": "cagrad", "grouping": "median", "antialiased": True, "lr_scale": 1.0}
    assert expected.items() <= metrics["settings"].items()
    assert len(read_ply(tmp_path / "splats.ply")) == metrics["gaussians"]
    assert f"{metrics['groups']['near']['psnr']:.2f}" in capsys.readouterr().out

    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for refused, cause in [
        (flags, "already holds results"),
        ("--recipe crossgrad --resume", "rule was 'cagrad', now 'symmetric'"),
        ("--overwrite --rule nonsense", "nonsense"),
    ]:
        assert train(scene, tmp_path, refused) == 1
        assert cause in error_line(capsys)
        assert contents(tmp_path) == before

    assert train(scene, tmp_path, "--overwrite --validation") == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["settings"]["grouping"] == "auto"
    assert len(list(tmp_path.glob("test_renders/*"))) == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--recipe best", "one of default"),
        ("--rule nonsense", "symmetric"),
        ("--rule cagrad --rule-options speed=1", "speed"),
        ("--rule cagrad --rule-options c=high", "high"),
        ("--rule cagrad --rule-options c", "NAME=VALUE"),
        ("--rule weighted --rule-options weights={'street':2}", "near"),
        ("--scope pixel", "pixel"),
        ("--pairing best", "balanced"),
        ("--grouping best", "median"),
        ("--backbone nerf", "vanilla"),
        ("--ratio 1 2 3", "ratio"),
        ("--renders 0", "renders"),
        ("--downscale 0", "downscale"),
        ("--seed -1", "seed"),
        ("--lr-scale nan", "lr_scale"),
        ("--max-gaussians 0", "max_gaussians"),
        ("--evaluations 0", "evaluations"),
        ("--device cuda:99", "not available"),
        ("--device tpu", "tpu"),
        ("--resume --overwrite", "contradict"),
    ],
)
def test_bad_flags_are_one_line_and_write_nothing(scene, tmp_path, capsys, flags, cause):
    assert train(scene, tmp_path / "out", flags) == 1
    assert cause in error_line(capsys)
    assert not (tmp_path / "out").exists()


def test_bad_scenes_are_one_line_and_write_nothing(tmp_path, capsys):
    cut = write_scene(tmp_path / "broken") / "images" / "05.png"
    cut.write_bytes(cut.read_bytes()[:200])
    write_scene(tmp_path / "single", heights=[1.0])
    for name, cause in [("absent", "absent"), ("single", "camera"), ("broken", "05.png")]:
        assert train(tmp_path / name, tmp_path / "out") == 1
        assert cause in error_line(capsys)
        assert not (tmp_path / "out").exists()


def test_an_out_that_cannot_hold_results_is_refused(scene, tmp_path, capsys):
    (tmp_path / "metrics.json").write_text("someone else's")
    assert train(scene, tmp_path / "metrics.json" / "out") == 1
    assert "is a file" in error_line(capsys)
    assert train(scene, tmp_path, "--resume") == 1
    assert "no checkpoint.pt" in error_line(capsys)


def test_compare_prints_and_writes_its_table(scene, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = "--recipes default default:views_per_step=1 --seeds 2 --renders 4 --device cpu"
    assert main(["compare", str(scene), *flags.split()]) == 0
    printed = capsys.readouterr().out
    (summary,) = tmp_path.glob("results/compare-floor*/comparison.json")
    score = json.loads(summary.read_text())["variants"][1]["psnr"]["regime_mean"]
    assert f"{score['mean']:.2f} ± {score['sd']:.2f}" in printed
    assert summary.with_suffix(".html").exists()


def test_the_demo_runs_twice_and_overwrites_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gradsurgery_integrations.city.write_city", write_scene)
    command = ["demo", "--renders", "4", "--device", "cpu"]
    assert main(command) == 0
    first = contents(tmp_path / "results" / "demo")
    assert main(command) == 0
    assert main([*command, "--out", "results/demo"]) == 1
    assert contents(tmp_path / "results" / "demo") == first
    with Image.open(tmp_path / "results" / "demo-2" / "demo.png") as picture:
        assert picture.width > picture.height > 300
    assert "One-view 3DGS: near" in capsys.readouterr().out


def test_without_the_extra_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gsplat", None)
    assert main(["demo"]) == 1
    assert 'pip install ".[splat]"' in error_line(capsys)


@pytest.mark.parametrize(
    "command", [[], *([name] for name in COMMANDS if name != "cameras")], ids=str
)
def test_help_does_not_wait_for_torch(command):
    python = [sys.executable, "-X", "importtime", "-m", "gradsurgery_integrations"]
    result = subprocess.run([*python, *command, "--help"], capture_output=True, text=True)
    assert result.returncode == 0
    assert "usage" in result.stdout
    assert "torch" not in result.stderr.split()
