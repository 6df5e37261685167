import json
import shutil

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from tests.integrations.training.tiny_scene import load, write_scene


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("intrinsics", lambda s: replace_in(s / "sparse/0/cameras.txt", "24 24", "25 25")),
        (
            "intrinsics",
            lambda s: (s / "sparse/0/cameras.txt").write_text("1 SIMPLE_RADIAL 24 16 24 12 8 0.1"),
        ),
        ("photos", lambda s: Image.new("RGB", (24, 16)).save(s / "images/05.png")),
        ("masks", lambda s: Image.new("L", (24, 16)).save(s / "masks/05.png")),
        ("masks", lambda s: (s / "masks/05.png").unlink()),
    ],
)
def test_identity_names_what_changed_and_survives_a_move(tmp_path, key, change):
    before = load(write_scene(tmp_path / "a", masks=True)).identity()
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert load(moved).identity() == before
    change(moved)
    after = load(moved).identity()
    assert [name for name in before if before[name] != after[name]] == [key]


def test_training_on_every_photo(tmp_path):
    capture = load(write_scene(tmp_path), train_on_all=True)
    assert (capture.train, capture.scored) == (list(range(18)), [])
    with pytest.raises(ValueError, match="contradict"):
        load(tmp_path, train_on_all=True, validation=True)


def write_poses(folder, positions, target=None):
    """Cameras that look along +x, or at `target`, with a photo each and no points."""
    frames = []
    for index, position in enumerate(np.array(positions, float)):
        pose = np.eye(4)
        forward = np.array([1.0, 0, 0]) if target is None else target - position
        pose[:3, :3] = Rotation.align_vectors([forward], [[0, 0, -1]])[0].as_matrix()
        pose[:3, 3] = position
        frames.append({"file_path": f"{index:03}.png", "transform_matrix": pose.tolist()})
        Image.new("RGB", (8, 8)).save(folder / f"{index:03}.png")
    (folder / "transforms.json").write_text(json.dumps({"fl_x": 8, "frames": frames}))
    return folder


RING = [(np.cos(angle), np.sin(angle), 0) for angle in np.arange(40) * np.pi / 20]


@pytest.mark.parametrize(
    ("extra", "target", "radius"),
    [
        ([], None, 1.1),
        ([(5, 0, 0)], np.zeros(3), 1.1),
        ([(0, 0, 30), (0, 3000, 0)], np.zeros(3), 1.1),
        ([(30, 0, 0), (31, 0, 0), (32, 0, 0), (33, 0, 0)], None, 1.1),
        ([(0, 0, 8), (0, 0, -8), (0, 8, 0), (0, -8, 0)], np.zeros(3), 8.8),  # a drone
    ],
)
def test_extent_counts_a_far_regime_but_no_stray_camera(tmp_path, extra, target, radius):
    capture = load(write_poses(tmp_path, RING + extra, target), train_on_all=True)
    assert capture.frame.radius == pytest.approx(radius)


def test_the_road_under_a_street_camera_is_not_culled(tmp_path):
    street = [(5 * i, 0, 3) for i in range(20)]
    aerial = [(40 * i - 400, 0, 150) for i in range(20)]
    write_poses(tmp_path, street + aerial)
    for has_points in (False, True):
        if has_points:
            road = np.random.default_rng(0).uniform((-400, -50, 0), (400, 50, 0), (5000, 3))
            trimesh.PointCloud(road).export(tmp_path / "points3D.ply")
        capture = load(tmp_path)
        near = [camera.near_plane * capture.frame.radius for camera in capture.cameras]
        assert 0.5 < min(near[:20]) <= max(near[:20]) <= 3.5 - 1.5 * has_points
        assert near[30] == pytest.approx(0.01 * capture.frame.radius)
        assert near[30] > 4


def test_wide_photos_are_shrunk_unless_a_factor_is_given(tmp_path):
    write_scene(tmp_path, heights=[1.0] * 3, sizes=((2000, 10), (1600, 8)))
    for downscale, widths in ((None, [1600, 1600]), (1, [2000, 1600]), (2.5, [800, 640])):
        capture = load(tmp_path, downscale=downscale)
        assert [camera.width for camera in capture.cameras[:2]] == widths
        assert any("1,600 pixels" in note for note in capture.notes) == (downscale is None)


def test_a_run_of_the_first_release_keeps_its_model_sizes_and_frame(tmp_path):
    write_scene(tmp_path / "all", heights=[1.0] * 12, sizes=((2000, 10),))
    write_scene(tmp_path, heights=[1.0] * 9 + [30.0], sizes=((2000, 10),), points=0)
    shutil.move(tmp_path / "all/sparse/0", tmp_path / "sparse/1")
    shutil.copytree(tmp_path / "all/images", tmp_path / "images", dirs_exist_ok=True)
    today = load(tmp_path)
    assert (len(today.cameras), today.cameras[0].width) == (12, 1600)
    assert today.as_started(today.identity()) is today

    first = today.as_started({"downscale": 1})
    assert (len(first.cameras), first.cameras[0].width, len(first.scene.points)) == (10, 2000, 0)
    assert first.frame.radius > 25
    assert {camera.near_plane for camera in first.cameras} == {0.01}
    assert first.identity()["downscale"] == 1
    assert today.as_started(first.identity()).identity() == first.identity()
