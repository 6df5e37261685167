import os
import shutil
import struct
import unicodedata

import numpy as np
import pycolmap
import pytest

from gradsurgery_integrations.scenes import load_scene
from tests.integrations.scenes.checks import assert_photos_match_views, assert_same_scene, names
from tests.integrations.scenes.writers import (
    ground_color,
    ground_points,
    make_shots,
    write_colmap_scene,
    write_model,
)

PARTS = ("cameras", "rigs", "frames", "images", "points3D")


def rig_model(folder, binary=True):
    options = pycolmap.SyntheticDatasetOptions(
        num_rigs=1, num_cameras_per_rig=3, num_frames_per_rig=2, num_points3D=6
    )
    options.num_points2D_without_point3D = 1
    pycolmap.set_random_seed(0)
    model = pycolmap.synthesize_dataset(options)
    (model.write_binary if binary else model.write_text)(folder)
    return model


@pytest.mark.parametrize("rigs", [True, False])
@pytest.mark.parametrize("binary", [True, False])
def test_model_gives_the_poses_points_and_photos_that_were_written(tmp_path, binary, rigs):
    shots = make_shots()
    scene = load_scene(write_colmap_scene(tmp_path, shots[::-1], binary=binary, rigs=rigs))
    assert names(scene) == [shot.name for shot in shots]
    assert scene.test_indices == [0, 8]
    np.testing.assert_allclose(scene.poses, [shot.pose for shot in shots], atol=1e-12)
    np.testing.assert_allclose(scene.points, ground_points(), atol=1e-6)
    np.testing.assert_allclose(scene.colors, ground_color(scene.points), atol=0.5 / 255 + 1e-6)
    assert scene.points.dtype == scene.colors.dtype == np.float32
    assert_photos_match_views(scene)


@pytest.mark.parametrize("binary", [True, False])
def test_rig_poses_and_depths_agree_with_pycolmap(tmp_path, binary):
    model = rig_model(tmp_path, binary)
    for view in load_scene(tmp_path, with_images=False).views:
        image = model.find_image_with_name(view.name)
        pose = image.cam_from_world()
        np.testing.assert_allclose(view.camera_to_world[:3], pose.inverse().matrix(), atol=1e-9)
        seen = [model.points3D[p.point3D_id].xyz for p in image.get_observation_points2D()]
        assert view.depth == pytest.approx(np.median([(pose * point)[2] for point in seen]))


@pytest.mark.parametrize("path", ["sparse", "sparse/0", "sparse/0/images.bin"])
def test_path_may_point_into_the_scene(tmp_path, path):
    scene = load_scene(write_colmap_scene(tmp_path) / path)
    assert_same_scene(scene, load_scene(tmp_path))
    assert_photos_match_views(scene)


def test_relative_path_out_of_the_model_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_colmap_scene(tmp_path) / "sparse/0")
    assert_photos_match_views(load_scene("."))
    assert_photos_match_views(load_scene("../0"))


@pytest.mark.parametrize("place", ["sparse", "sparse/1", "colmap/sparse/0"])
def test_model_is_found_in_the_usual_places(tmp_path, place):
    shutil.rmtree(write_colmap_scene(tmp_path) / "sparse")
    write_model(tmp_path / place, make_shots())
    assert_photos_match_views(load_scene(tmp_path))


@pytest.mark.parametrize("binary", [True, False])
def test_scene_without_points(tmp_path, binary):
    empty = write_colmap_scene(tmp_path / "empty", points=0, binary=binary)
    absent = write_colmap_scene(tmp_path / "absent", binary=binary)
    next(absent.glob("sparse/0/points3D.*")).unlink()
    for scene in map(load_scene, (empty, absent)):
        assert scene.points.shape == scene.colors.shape == (0, 3)
        assert scene.depths is None
        assert len(scene.views) == 12


@pytest.mark.parametrize("binary", [True, False])
def test_names_keep_folders_spaces_and_accents(tmp_path, binary):
    written = ["a/0 (copy) 100%20.png", "b/0.png", "c/0.png", "été/東京.png"]
    folder = write_colmap_scene(tmp_path, make_shots(written))
    saved = [name.replace("/", "\\") for name in written]
    shutil.rmtree(folder / "sparse")
    write_model(folder / "sparse/0", make_shots(saved), binary=binary)
    (folder / "images/été").rename(folder / "images" / unicodedata.normalize("NFD", "été"))
    scene = load_scene(folder)
    assert names(scene) == written
    assert_photos_match_views(scene)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t"),
        str.rstrip,
        lambda text: text + "\n\n",
    ],
)
@pytest.mark.parametrize("points", [0, 20])
def test_text_model_as_editors_save_it(tmp_path, resave, points):
    clean = load_scene(write_colmap_scene(tmp_path, binary=False, points=points))
    for path in tmp_path.glob("sparse/0/*"):
        path.write_bytes(resave(path.read_text()).encode())
    assert_same_scene(load_scene(tmp_path), clean)


def test_georeferenced_scene_is_moved_to_where_float32_resolves_it(tmp_path):
    model = pycolmap.Reconstruction(write_colmap_scene(tmp_path) / "sparse/0")
    assert not load_scene(tmp_path).origin.any()
    shift = np.array([4.2e6, 1.7e5, 4.8e6])
    model.transform(pycolmap.Sim3d(1.0, pycolmap.Rotation3d(), shift))
    model.write(tmp_path / "sparse/0")
    scene = load_scene(tmp_path)
    np.testing.assert_allclose(scene.points + scene.origin - shift, ground_points(), atol=1e-5)
    positions = scene.poses[:, :3, 3] + scene.origin - shift
    np.testing.assert_allclose(positions, [s.pose[:3, 3] for s in make_shots()], atol=1e-5)


@pytest.mark.parametrize("part", PARTS)
def test_binary_file_cut_at_any_byte_is_refused(tmp_path, part):
    rig_model(tmp_path)
    path = tmp_path / f"{part}.bin"
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=rf"{part}\.bin: truncated"):
            load_scene(tmp_path, with_images=False)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("count", [0, 2**62])
def test_binary_file_with_a_wrong_count_is_refused(tmp_path, part, count):
    rig_model(tmp_path)
    path = tmp_path / f"{part}.bin"
    path.write_bytes(struct.pack("<Q", count) + path.read_bytes()[8:])
    with pytest.raises(ValueError, match=rf"{part}\.bin: .*corrupt"):
        load_scene(tmp_path, with_images=False)


@pytest.mark.parametrize("has_headers", [True, False])
@pytest.mark.parametrize("part", PARTS)
def test_text_file_that_lost_a_record_is_refused_by_name(tmp_path, part, has_headers):
    rig_model(tmp_path, binary=False)
    path = tmp_path / f"{part}.txt"
    lines = [row for row in path.read_text().splitlines(True) if has_headers or row[0] != "#"]
    before_last_line = "".join(lines[:-1])
    cuts = {*range(0, len(before_last_line), 23), *np.cumsum([len(row) for row in lines[:-1]])}
    for size in cuts:
        path.write_text(before_last_line[:size])
        with pytest.raises(ValueError, match=rf"{part}\.txt"):
            load_scene(tmp_path, with_images=False)


def test_poses_without_their_blank_lines_are_not_halved(tmp_path):
    path = write_model(tmp_path, make_shots(), points=0, binary=False, rigs=False) / "images.txt"
    path.write_text("".join(row for row in path.read_text().splitlines(True) if row[0].isdigit()))
    with pytest.raises(ValueError, match=r"images\.txt: line 2: .*after each pose"):
        load_scene(tmp_path, with_images=False)


@pytest.mark.parametrize(
    ("part", "offset", "values", "message"),
    [
        ("images", 12, [np.nan], r"images\.bin: the pose of far_00\.png is not finite"),
        ("images", 44, [np.inf], r"images\.bin: the pose of far_00\.png is not finite"),
        ("images", 12, [0] * 4, r"images\.bin: the pose of far_00\.png .*not a rotation"),
        ("cameras", 32, [-1], r"cameras\.bin: camera 1: .*positive size and focal length"),
        ("cameras", 12, [0.1], r"cameras\.bin: record 1: unknown camera model"),
        ("points3D", 16, [np.nan], r"points3D\.bin: 1 of 200 points are not finite"),
    ],
)
def test_bad_number_in_a_binary_model(tmp_path, capfd, part, offset, values, message):
    with (write_model(tmp_path, make_shots(), rigs=False) / f"{part}.bin").open("r+b") as file:
        file.seek(offset)
        file.write(np.array(values, "<f8").tobytes())
    with pytest.raises(ValueError, match=message):
        load_scene(tmp_path, with_images=False)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("part", ["images", "frames"])
def test_non_finite_pose_in_a_text_model(tmp_path, part):
    path = write_model(tmp_path, make_shots(), binary=False) / f"{part}.txt"
    rows = [row.split(" ") for row in path.read_text().splitlines() if row[:1] != "#"]
    rows[0][6] = "-nan"
    path.write_text("\n".join(map(" ".join, rows)))
    with pytest.raises(ValueError, match=rf"{part}\.txt: line 1: nan is not finite"):
        load_scene(tmp_path, with_images=False)


@pytest.mark.parametrize("part", ["cameras", "images", "rigs", "frames"])
def test_missing_model_file_is_named(tmp_path, part):
    (write_colmap_scene(tmp_path) / f"sparse/0/{part}.bin").unlink()
    with pytest.raises(FileNotFoundError, match=rf"{part}\.bin: missing"):
        load_scene(tmp_path)


@pytest.mark.parametrize("kept", [0, 5])
def test_three_file_model_that_lacks_cameras(tmp_path, kept):
    path = write_model(tmp_path, make_shots(), binary=False, rigs=False) / "cameras.txt"
    path.write_text("".join(path.read_text().splitlines(True)[3 : 3 + kept]))
    with pytest.raises(ValueError, match=r"images\.txt: .* records that cameras\.txt lacks"):
        load_scene(tmp_path, with_images=False)
