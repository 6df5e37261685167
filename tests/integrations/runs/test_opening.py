"""Runs and PLYs open as the model that was trained, and bad files get a clear line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.lib import recfunctions

from gradsurgery_integrations.runs.folder import train_to_folder
from gradsurgery_integrations.runs.open_options import OpenOptions
from gradsurgery_integrations.runs.opening import open_model
from gradsurgery_integrations.runs.splat_reading import read_splats, trained_ply
from gradsurgery_integrations.training.evaluation import evaluate
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import Budget, Settings
from tests.integrations.training.tiny_scene import load, read_ply, short_run, write_scene

FAR_AWAY = 4e6


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Georeferenced, downscaled and on white: nothing is read back by luck of a default."""
    folder = tmp_path_factory.mktemp("opening")
    scene = write_scene(folder / "scene", sizes=((48, 32),), unit=7.0, origin=FAR_AWAY)
    train_to_folder(short_run(load(scene, downscale=2, background="white")), folder / "run")
    return folder / "run"


def stored(run):
    return json.loads((run / "metrics.json").read_text())


def scores(metrics):
    return pytest.approx([view["psnr"] for view in metrics["views"]], abs=0.01)


def scores_of(path, device="cpu", **options):
    metrics = evaluate(open_model(path, OpenOptions(device=str(device), **options)))
    return [view["psnr"] for view in metrics["views"]]


def write_ply(path, vertices, encoding="binary_little_endian"):
    kinds = {4: "float", 8: "double"}
    columns = [f"property {kinds[vertices[n].itemsize]} {n}" for n in vertices.dtype.names]
    header = ["ply", f"format {encoding} 1.0", f"element vertex {len(vertices)}", *columns]
    if encoding == "ascii":
        body = "".join(" ".join(map(str, row)) + "\n" for row in vertices.tolist()).encode()
    else:
        order = ">" if "big" in encoding else "<"
        body = recfunctions.repack_fields(vertices)
        body = body.astype(body.dtype.newbyteorder(order)).tobytes()
    path.write_bytes("\n".join([*header, "end_header\n"]).encode() + body)
    return path


def test_a_run_scores_as_its_metrics_say(run, device):
    assert scores_of(run, device) == scores(stored(run))


def test_so_does_a_run_without_its_checkpoint(run, tmp_path):
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("*.pt"))
    assert scores_of(tmp_path / "run") == scores(stored(run))


def test_a_runs_ply_scores_as_the_file_does(run):
    ply = trained_ply(run)
    assert np.mean(scores_of(ply)) == pytest.approx(stored(run)["plys"][ply.name]["psnr"], abs=0.01)


def test_a_scaffold_run_opens_as_its_networks(run, tmp_path):
    capture = load(run.parent / "scene", downscale=2)
    settings = Settings(budget=Budget("scaffold", renders=4, max_gaussians=600))
    metrics = train_to_folder(Run(capture, settings), tmp_path)
    assert scores_of(tmp_path) == scores(metrics)


def test_a_labels_file_is_found_from_another_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("labels.csv").write_text("".join(f"{i:02d}.png,{'ab'[i > 4]}\n" for i in range(18)))
    capture = load(run.parent / "scene", downscale=2, score_grouping="labels.csv")
    train_to_folder(short_run(capture, renders=2), Path("run"))
    monkeypatch.chdir("run")
    assert set(open_model(Path()).capture.regimes.names) == {"a", "b"}


def test_a_released_checkpoint_opens_with_its_scene(shared_data, tmp_path, caplog):
    shutil.copyfile(shared_data.parent / "stored/checkpoint_v1.pt", tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match="pass --scene"):
        open_model(tmp_path)
    assert np.mean(scores_of(tmp_path, scene=shared_data / "courtyard")) > 16.5
    assert "unfinished: 100 of 200" in caplog.text


@pytest.mark.parametrize("encoding", ["binary_little_endian", "binary_big_endian", "ascii"])
def test_another_trainers_ply_opens_in_map_coordinates(run, tmp_path, encoding):
    ours = read_ply(trained_ply(run))
    theirs = np.zeros(len(ours), [(name, "<f8") for name in ("nx", *ours.dtype.names[::-1])])
    origin = dict(zip("xyz", stored(run)["ply_origin"], strict=True))
    for name in ours.dtype.names:
        theirs[name] = ours[name].astype(float) + origin.get(name, 0)
    theirs = np.append(theirs, theirs[:1])
    theirs["opacity"][-1] = np.nan
    ply = write_ply(tmp_path / "point_cloud.ply", theirs, encoding)
    opened = open_model(ply, OpenOptions(run.parent / "scene", device="cpu"))
    assert not opened.settings.recipe.antialiased
    for name, value in (
        open_model(trained_ply(run), OpenOptions(device="cpu")).backbone.export().items()
    ):
        torch.testing.assert_close(opened.backbone.export()[name], value)


def test_a_moved_or_wrong_scene_is_named(run, tmp_path, caplog):
    scene = write_scene(tmp_path / "scene", sizes=((48, 32),), origin=50.0)
    with pytest.raises(ValueError, match="trained on other cameras or points"):
        open_model(run, OpenOptions(scene))
    as_file = stored(run)["plys"]["splats.ply"]["psnr"]
    assert np.mean(scores_of(run / "splats.ply", scene=scene)) == pytest.approx(as_file, abs=0.3)
    assert "looks like none" not in caplog.text
    open_model(Path(shutil.copy(run / "splats.ply", tmp_path)), OpenOptions(scene))
    assert "looks like none of the photos" in caplog.text

    metrics = train_to_folder(short_run(load(scene), renders=2), tmp_path / "run")
    moved = scene.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match=r"no longer .*: pass --scene"):
        open_model(tmp_path / "run")
    assert scores_of(tmp_path / "run", scene=moved) == scores(metrics)
    shutil.copyfile(moved / "images/01.png", moved / "images/00.png")
    open_model(tmp_path / "run", OpenOptions(moved))
    assert "The photos differ" in caplog.text


def test_files_that_hold_no_gaussians_are_refused_by_cause(run, tmp_path):
    whole, vertices = trained_ply(run).read_bytes(), read_ply(trained_ply(run))
    bad = tmp_path / "bad.ply"
    for content, cause in [
        (b"", "not a PLY"),
        (b"\x1f\x8b\x08", "not a PLY"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (whole[:200], "truncated"),
        (whole[:-100], "truncated"),
        (write_ply(bad, vertices, "ascii").read_bytes()[:-2000], "truncated"),
        (write_ply(bad, vertices[:0]).read_bytes(), "no finite Gaussian"),
        (write_ply(bad, vertices[["x", "y", "z"]]).read_bytes(), "lack scale_0"),
        (whole.replace(b"f_rest_44", b"f_else_44"), "44 f_rest"),
        (whole.replace(b"float x", b"uint packed_position"), "compressed PLY"),
    ]:
        bad.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            read_splats(bad)
