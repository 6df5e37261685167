"""Nothing in a run's folder is lost or mixed up."""

import json
import os
import shutil

import pytest

from gradsurgery_integrations.runs import folder, results
from gradsurgery_integrations.runs.folder import train_to_folder
from tests.integrations.training.tiny_scene import load, short_run, write_scene


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return load(write_scene(tmp_path_factory.mktemp("floor")))


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr(results, "run_page", lambda *_: "")


@pytest.fixture
def train(capture, tmp_path):
    def train(existing="refuse", recipe="default", seed=0, **options):
        run = short_run(capture, recipe, renders=4, seed=seed)
        return train_to_folder(run, tmp_path, existing=existing, **options)

    return train


def contents(out):
    files = (path for path in out.rglob("*") if path.is_file())
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in files}


def put(out, names):
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(name)
    return {name: name.encode() for name in names}


def as_first_release(out, metrics):
    for name in ("splats.spz", "ply_to_spz.json", "cameras.json"):
        (out / name).unlink()
    shutil.copyfile(out / "splats.ply", out / "splats_antialiased.ply")
    metrics["plys"]["splats_antialiased.ply"] = metrics["plys"]["splats.ply"]
    del metrics["files"], metrics["spz"]
    (out / "metrics.json").write_text(json.dumps({**metrics, "version": 1}))


def crash(*_):
    raise ZeroDivisionError


def test_overwriting_removes_all_that_we_wrote_and_nothing_else(train, tmp_path):
    pytest.importorskip("tensorboard")
    train(tensorboard=True)
    old_events = set(tmp_path.glob("tensorboard/*"))
    names = ["tensorboard/other/events", "tensorboard/events.out.tfevents.1", "sfm/points3D.bin"]
    theirs = put(tmp_path, [*names, "test_renders/00099_figure.png", "notes.txt"])
    metrics = train("overwrite", "vanilla", tensorboard=True)
    (events,) = tmp_path.glob("tensorboard/*.gradsurgery")
    assert events not in old_events
    ours = {*metrics["files"], "metrics.json", "checkpoint.pt", f"tensorboard/{events.name}"}
    assert {k: v for k, v in contents(tmp_path).items() if k not in ours} == theirs


def test_another_programs_files_under_our_names_are_kept(train, tmp_path, caplog):
    put(
        tmp_path, ["checkpoint.pt", "metrics.json", "splats.ply", "splats.kept.ply", "test_renders"]
    )
    train("overwrite")
    kept = {name: text for name, text in contents(tmp_path).items() if "kept" in name}
    assert kept == {
        "checkpoint.kept.pt": b"checkpoint.pt",
        "metrics.kept.json": b"metrics.json",
        "splats.kept.ply": b"splats.kept.ply",
        "splats.kept-2.ply": b"splats.ply",
        "test_renders.kept": b"test_renders",
    }
    assert "kept as splats.kept-2.ply" in caplog.text


@pytest.mark.parametrize("version", [1, 2])
def test_an_edited_model_is_kept_but_not_among_the_new_results(train, tmp_path, version):
    metrics = train()
    if version == 1:
        as_first_release(tmp_path, metrics)
    put(tmp_path, ["splats.ply"])
    os.utime(tmp_path / "splats.ply", (2**32, 2**32))
    train("overwrite", "vanilla")
    assert [name for name in contents(tmp_path) if "kept" in name or "anti" in name] == [
        "splats.kept.ply"
    ]


def test_the_first_releases_second_ply_is_restored(train, tmp_path):
    as_first_release(tmp_path, train())
    before = contents(tmp_path)
    (tmp_path / "splats_antialiased.ply").unlink()
    train("resume")
    assert contents(tmp_path) == before


def test_a_scenes_own_cameras_json_is_not_replaced(train, capture, tmp_path):
    train()
    for name in ("checkpoint.pt", "metrics.json"):
        (tmp_path / name).unlink()
    shutil.copytree(capture.path / "images", tmp_path / "images")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="holds the scene"):
        train_to_folder(short_run(load(tmp_path)), tmp_path, existing="overwrite")
    assert contents(tmp_path) == before


def test_an_edited_list_of_results_reaches_no_other_file(train, tmp_path):
    metrics = train()
    theirs = put(tmp_path, ["photo.png", "notes.txt"])
    metrics["views"][0]["file"], metrics["plys"]["notes.txt"] = "test_renders/../photo.png", {}
    del metrics["files"]
    (tmp_path / "metrics.json").write_text(json.dumps(metrics))
    train("overwrite")
    assert theirs.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("during", ["training", "export"])
def test_old_results_stay_until_the_new_ones_exist(train, tmp_path, monkeypatch, during):
    train()
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(results, "run_page", crash)
        with pytest.raises(ZeroDivisionError):
            train("overwrite", seed=1, **({"on_step": crash} if during == "training" else {}))
    assert before.items() <= contents(tmp_path).items()
    assert folder.saved_settings(tmp_path)["seed"] == 1

    assert train("resume", seed=1)["settings"]["seed"] == 1
    assert folder.saved_settings(tmp_path)["seed"] == 1
    assert contents(tmp_path).keys() == before.keys()
    assert contents(tmp_path)["splats.ply"] != before["splats.ply"]


@pytest.mark.parametrize("moves", range(0, 7, 2))
def test_a_kill_while_results_change_places_mixes_no_runs(train, tmp_path, monkeypatch, moves):
    train()
    old, move_in, left = contents(tmp_path), results.move_in, iter(range(moves))
    with monkeypatch.context() as patch:
        patch.setattr(results, "move_in", lambda *paths: (next(left), move_in(*paths)))
        with pytest.raises(StopIteration):
            train("overwrite", seed=1)
    assert "metrics.json" not in contents(tmp_path)
    assert contents(tmp_path).get("splats.ply") != old["splats.ply"]
    train("resume", seed=1)
    assert contents(tmp_path).keys() == old.keys()


def test_resuming_a_finished_run_only_restores_what_is_missing(train, tmp_path):
    def stamps():
        return {name: (tmp_path / name).stat().st_mtime_ns for name in contents(tmp_path)}

    metrics = train()
    put(tmp_path, ["splats.ply"])
    before, stamped = contents(tmp_path), stamps()
    assert train("resume") == metrics
    assert stamps() == stamped
    (tmp_path / "splats.spz").unlink()
    train("resume")
    assert contents(tmp_path) == before


def test_another_runs_results_are_not_taken_for_the_checkpoints(train, tmp_path):
    train(seed=1)
    checkpoint = (tmp_path / "checkpoint.pt").read_bytes()
    train("overwrite")
    (tmp_path / "checkpoint.pt").write_bytes(checkpoint)
    assert train("resume", seed=1)["settings"]["seed"] == 1
