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
    write_images,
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


@pytest.mark.parametrize(
    "place", ["sparse", "sparse/1", "sparse/aligned", "colmap/sparse/0", "model"]
)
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
def test_text_file_that_lost_a_record_is_named(tmp_path, part, has_headers):
    rig_model(tmp_path, binary=False)
    path = tmp_path / f"{part}.txt"
    lines = [row for row in path.read_text().splitlines(True) if has_headers or row[0] != "#"]
    lines = lines[: -2 if part == "images" else -1]
    text = "".join(lines)
    for size in {*range(0, len(text), 23), *np.cumsum([len(row) for row in lines])}:
        path.write_text(text[:size])
        try:
            scene = load_scene(tmp_path, with_images=False)
        except ValueError as error:
            said = str(error)
        else:  # without its header, a cloud that was cut is like one that was filtered
            assert part == "points3D"
            assert not has_headers or not len(scene.points)
            said = " ".join(scene.notes) if len(scene.points) else "points3D.txt"
        assert f"{part}.txt" in said


def test_poses_without_their_blank_lines_are_not_halved(tmp_path):
    path = write_model(tmp_path, make_shots(), points=0, binary=False, rigs=False) / "images.txt"
    path.write_text("".join(row for row in path.read_text().splitlines(True) if row[0].isdigit()))
    with pytest.raises(ValueError, match=r"images\.txt: line 2: .*after each pose"):
        load_scene(tmp_path, with_images=False)


def overwrite(path, offset, values):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(np.array(values, "<f8").tobytes())


@pytest.mark.parametrize(
    ("part", "offset", "values", "cause"),
    [
        ("images", 12, [np.nan], "images.bin: the pose of far_00.png is not finite"),
        ("images", 44, [np.inf], "images.bin: the pose of far_00.png is not finite"),
        ("images", 12, [0] * 4, "images.bin: the pose of far_00.png is mirrored or singular"),
        ("cameras", 32, [-1], "cameras.bin: camera 1: the calibration must be finite, with a posi"),
        ("cameras", 32, [np.nan], "cameras.bin: camera 1: the calibration is not finite"),
    ],
)
def test_bad_camera_in_a_binary_model_is_left_out(tmp_path, capfd, part, offset, values, cause):
    whole = load_scene(write_colmap_scene(tmp_path, rigs=False))
    overwrite(tmp_path / f"sparse/0/{part}.bin", offset, values)
    scene = load_scene(tmp_path)
    assert names(scene) == names(whole)[1:]
    assert names(scene, scene.test_indices) == ["near_01.png"]
    np.testing.assert_array_equal(scene.poses, whole.poses[1:])
    assert_photos_match_views(scene)
    (note,) = scene.notes
    assert cause in scene.left_out["far_00.png"]
    assert "far_00.png" in note
    assert capfd.readouterr().err == ""


def test_unknown_camera_model_in_a_binary_file(tmp_path):
    overwrite(write_model(tmp_path, make_shots(), rigs=False) / "cameras.bin", 12, [0.1])
    with pytest.raises(ValueError, match=r"cameras\.bin: record 1: unknown camera model"):
        load_scene(tmp_path, with_images=False)


def test_bad_point_in_a_binary_model_is_left_out(tmp_path):
    overwrite(write_model(tmp_path, make_shots()) / "points3D.bin", 16, [np.nan])
    scene = load_scene(tmp_path, with_images=False)
    np.testing.assert_allclose(scene.points, ground_points()[1:], atol=1e-6)
    assert "Left out 1 of 200 points" in scene.notes[0]
    assert np.isfinite(scene.depths).all()


def edit_records(path, edit):
    rows = [row.split(" ") for row in path.read_text().splitlines() if row[:1] != "#"]
    edit(rows)
    path.write_text("".join(" ".join(row) + "\n" for row in rows))


@pytest.mark.parametrize("value", ["-nan", "-nan(ind)", "NaN", "1.#QNAN", "inf", "-1.#INF"])
@pytest.mark.parametrize(
    ("part", "column", "views", "points"),
    [
        ("cameras", 4, 11, 200),
        ("images", 1, 11, 200),
        ("images", 6, 11, 200),
        ("frames", 6, 11, 200),
        ("points3D", 2, 12, 199),
        ("points3D", 7, 12, 200),
    ],
)
def test_non_finite_number_in_a_text_model(tmp_path, value, part, column, views, points):
    write_model(tmp_path, make_shots(), binary=False, rigs=part == "frames")
    edit_records(tmp_path / f"{part}.txt", lambda rows: rows[0].__setitem__(column, value))
    scene = load_scene(tmp_path, with_images=False)
    assert (len(scene.views), len(scene.points)) == (views, points)
    assert len(scene.notes) == (column != 7)


@pytest.mark.parametrize("track", ["", "0 0", "1 0 1 0", "999 999", "-1 -1", "0"])
def test_tracks_may_say_anything(tmp_path, track):
    clean = load_scene(write_colmap_scene(tmp_path, binary=False))

    def make_up(rows):
        rows[:] = [[*row[:8], track] for row in rows]

    edit_records(tmp_path / "sparse/0/points3D.txt", make_up)
    assert_same_scene(load_scene(tmp_path), clean)
    np.testing.assert_array_equal(load_scene(tmp_path).depths, clean.depths)


@pytest.mark.parametrize("binary", [True, False])
def test_cloud_of_another_model_gives_points_but_no_depths(tmp_path, binary):
    other = pycolmap.Reconstruction(write_model(tmp_path / "other", make_shots(far=20)))
    other.transform(pycolmap.Sim3d(30.0, pycolmap.Rotation3d(), np.zeros(3)))
    (other.write_binary if binary else other.write_text)(tmp_path / "other")
    model = write_model(tmp_path / "model", make_shots(), binary=binary)
    shutil.copy(tmp_path / "other" / ("points3D.bin" if binary else "points3D.txt"), model)
    scene = load_scene(model, with_images=False)
    np.testing.assert_allclose(scene.points, 30 * ground_points(), atol=1e-4)
    assert scene.depths is None


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("parent", ["sparse", "colmap/sparse"])
def test_of_several_models_the_largest_is_read(tmp_path, parent, binary):
    shots = make_shots()
    write_images(tmp_path / "images", shots)
    for number, count in ((0, 2), (2, 5), (10, 12), (11, 12)):
        write_model(tmp_path / parent / str(number), shots[:count], binary=binary, points=number)
    (write_model(tmp_path / parent / "1", shots) / "images.bin").write_bytes(b"")
    for path in (tmp_path, tmp_path / parent):
        scene = load_scene(path)
        assert (len(scene.views), len(scene.points)) == (12, 10)
        assert "Of 5 COLMAP models" in scene.notes[0]
    assert len(load_scene(tmp_path / parent / "2").views) == 5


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
