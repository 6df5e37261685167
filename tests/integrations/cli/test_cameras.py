"""`gradsurgery cameras`, with the grouping strings behind it."""

import json

import numpy as np
import pytest

from gradsurgery_integrations.cli import main
from gradsurgery_integrations.scenes import load_scene
from tests.integrations.cameras import captures

POSES = captures.block(np.random.default_rng(0), 20, 10, height=100).poses
STREET, AERIAL = [f"street_{i:02}" for i in range(20)], [f"aerial_{i:02}" for i in range(10)]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    lens = {"width": 64, "height": 48, "fx": 50, "fy": 50}
    cameras = [
        {
            "img_name": name,
            "position": pose[:3, 3].tolist(),
            "rotation": pose[:3, :3].tolist(),
            **lens,
        }
        for name, pose in zip(STREET + AERIAL, POSES, strict=True)
    ]
    (tmp_path / "cameras.json").write_text(json.dumps(cameras))
    monkeypatch.chdir(tmp_path)
    return lambda *options: (main(["cameras", "cameras.json", *options]), *capsys.readouterr())


@pytest.mark.parametrize(
    "grouping", ["auto", "altitude", "KMeans:2", "near=street,far=*_0?,far=x", "labels.csv"]
)
def test_json_is_all_that_is_printed_or_written(run, tmp_path, grouping):
    rows = [f"{name},{int(name in AERIAL)}" for name in STREET + AERIAL]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    status, out, _ = run("--json", "--grouping", grouping)
    assert status == 0
    assert json.loads(out) == {"hybrid": True, "groups": {"near": STREET, "far": AERIAL}}
    assert not list(tmp_path.glob("*.png"))


def test_a_labels_file_may_leave_out_test_views_only(run, tmp_path):
    scene = load_scene(tmp_path / "cameras.json", with_images=False)
    names = [scene.views[i].name for i in scene.train_indices]
    assert len(names) < 30
    rows = [f"{name},{name[:6]}" for name in names]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    _, out, _ = run("--json", "--grouping", "labels.csv")
    assert json.loads(out)["groups"] == {"street": STREET, "aerial": AERIAL}
    (tmp_path / "labels.csv").write_text("\n".join(rows[1:]))
    assert "no label for 1 of 30" in run("--grouping", "labels.csv")[2]


def test_the_default_plot_never_replaces_a_file(run, tmp_path):
    (tmp_path / "cameras.png").write_text("mine")
    _, out, _ = run()
    for part in ("30 cameras in 2 regimes", "Reason:", "Bimodality", "cameras-2.png"):
        assert part in out
    assert (tmp_path / "cameras.png").read_text() == "mine"
    assert (tmp_path / "cameras-2.png").read_bytes().startswith(b"\x89PNG")


def test_a_named_plot_is_replaced_only_when_asked(run, tmp_path):
    (tmp_path / "a.svg").write_text("mine")
    status, _, error = run("--plot", "a.svg")
    assert (status, (tmp_path / "a.svg").read_text()) == (1, "mine")
    assert "--overwrite" in error
    _, out, _ = run("--json", "--plot", "a.svg", "--overwrite")
    assert json.loads(out)["hybrid"]
    assert "<svg" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--grouping", "best"], "give one of auto, median"),
        (["--grouping", "absent.csv"], "no labels file"),
        (["--grouping", "near=street,aerial"], "REGIME=PATTERN"),
        (["--plot", "plot.doc"], "must end in .png"),
    ],
)
def test_bad_options_are_explained(run, options, message):
    status, out, error = run(*options)
    assert (status, out) == (1, "")
    assert message in error
