"""`gradsurgery train` on poses without points, and on photos without poses."""

import json

import numpy as np
import pycolmap
import pytest
from PIL import Image
from scipy.spatial import procrustes

from gradsurgery_integrations.cli import main
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.settings import DataOptions
from tests.integrations.scenes.textured import height_of, write_valley
from tests.integrations.scenes.writers import transforms_document, write_json
from tests.integrations.training.tiny_scene import write_scene


def train(scene, out, flags=""):
    common = "--renders 4 --evaluations 1 --device cpu --downscale 4 --max-gaussians 500"
    return main(["train", str(scene), "--out", str(out), *common.split(), *flags.split()])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def forbid_features(monkeypatch):
    monkeypatch.setattr(pycolmap, "extract_features", lambda *_, **__: pytest.fail("not reused"))


def test_points_are_triangulated_from_the_training_photos_and_kept(tmp_path, capfd, monkeypatch):
    scene, out = tmp_path / "scene", tmp_path / "out"
    shots = write_valley(scene / "images")
    write_json(scene / "transforms.json", transforms_document(shots))
    before = contents(scene)
    assert train(scene, out) == 0
    assert "triangulated" in capfd.readouterr().out
    assert contents(scene) == before

    Image.new("RGB", (160, 120)).save(scene / "images/0.jpg")  # the test view
    afresh = Capture(scene, DataOptions(device="cpu")).scene
    forbid_features(monkeypatch)
    kept = Capture(scene, DataOptions(device="cpu"), out / "sfm").scene
    np.testing.assert_array_equal(kept.points, afresh.points)
    assert len(kept.points) > 200
    assert np.quantile(np.abs(kept.points[:, 2] - height_of(kept.points)), 0.9) < 0.05
    assert np.median(kept.colors[:, 2] / kept.colors[:, 0]) == pytest.approx(0.5, abs=0.03)
    np.testing.assert_allclose(kept.poses, [shot.pose for shot in shots], atol=1e-12)
    np.testing.assert_allclose(kept.depths, 3.7, atol=0.4)


def test_a_folder_of_photos_is_reconstructed_once(tmp_path, capfd, monkeypatch):
    photos, out = tmp_path / "my photos", tmp_path / "out"
    shots = write_valley(photos, name="drone/é {}.jpg", model="drone")
    write_valley(photos, 4, seed=1, name="street/{}.jpg", model="phone")
    Image.new("RGB", (160, 120)).save(photos / "lens cap.png")
    before = contents(photos)
    assert train(photos, out) == 0
    printed = capfd.readouterr()
    assert "placed 6 of 11 photos" in printed.out
    assert "2 separate models" in printed.out
    assert "without: street/0.jpg, street/1.jpg, street/2.jpg, street/3.jpg." in printed.out
    assert "1 photos did not register: lens cap.png." in printed.out
    stages = {line.split(":")[0] for line in printed.err.splitlines()}
    assert stages == {"Finding features", "Matching", "Placing cameras", "default"}
    assert contents(photos) == before

    forbid_features(monkeypatch)
    scene = Capture(photos, DataOptions(device="cpu"), out / "sfm").scene
    assert [view.name for view in scene.views] == [shot.name for shot in shots]
    assert procrustes(scene.poses[:, :3, 3], [shot.pose[:3, 3] for shot in shots])[2] < 1e-3
    (focal_length,) = {view.intrinsics[0, 0] for view in scene.views}
    assert focal_length == pytest.approx(176, rel=0.05)
    moved = photos.rename(tmp_path / "moved")
    for flags in ("--resume", "--overwrite --downscale 8"):
        assert train(moved, out, flags) == 0
        assert "lens cap.png" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("count", "cause"), [(2, "2 photos, where 3"), (4, "could not place its 4")]
)
def test_photos_that_give_no_poses_are_refused_and_nothing_is_left(tmp_path, capfd, count, cause):
    for index in range(count):
        Image.new("RGB", (48, 32)).save(tmp_path / f"{index}.jpg")
    np.save(tmp_path / "poses_bounds.npy", np.zeros((count, 17)))
    assert train(tmp_path, tmp_path / "out") == 1
    error = capfd.readouterr().err.splitlines()[-1]
    assert cause in error
    assert "LLFF" in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", ["--rule nonsense", "--backbone nonsense", "--downscale 0.5"])
def test_a_mistyped_flag_is_refused_before_the_long_work(tmp_path, capfd, monkeypatch, flags):
    write_valley(tmp_path, 3)
    forbid_features(monkeypatch)
    assert train(tmp_path, tmp_path / "out", flags) == 1
    assert flags.split()[1] in capfd.readouterr().err


def test_training_on_every_photo_but_one_that_is_gone(tmp_path, capsys):
    (write_scene(tmp_path) / "images/05.png").unlink()
    assert train(tmp_path, tmp_path / "out", "--train-on-all --downscale 1.5") == 0
    printed = capsys.readouterr().out
    assert "No photo: 05.png" in printed
    assert "Training on 17 views" in printed
    assert json.loads((tmp_path / "out/metrics.json").read_text())["psnr"] is None
    assert (tmp_path / "out/splats.ply").exists()
