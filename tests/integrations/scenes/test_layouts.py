"""Small scenes in the layouts of the benchmarks, whose real images are not used."""

import math

import numpy as np
import pytest

from gradsurgery_integrations.scenes import load_scene
from tests.integrations.scenes.checks import assert_photos_match_views, names
from tests.integrations.scenes.writers import (
    make_camera,
    make_shots,
    transforms_document,
    write_colmap_scene,
    write_images,
    write_json,
)


@pytest.mark.parametrize(("train", "test"), [("1.5", "test1.6"), ("1.8", "test1.9")])
def test_uc_gs(tmp_path, train, test):
    evaluated, trained = ["eval_1.png", "eval_2.png"], ["train_1.png", "train_352.png"]
    scene_folder = write_colmap_scene(
        tmp_path / f"traina20g{train}", make_shots(evaluated + trained)
    )
    for shifted in (test, test + "d5"):
        write_colmap_scene(tmp_path / shifted, make_shots(trained + evaluated, near=1))
        (tmp_path / shifted / "images/train_1.png").unlink()

    scene = load_scene(scene_folder)
    assert names(scene, scene.test_indices) == evaluated
    scene = load_scene(tmp_path)
    assert names(scene, scene.train_indices) == trained
    shifted = [f"{folder}/{name}" for folder in (test, test + "d5") for name in evaluated]
    assert names(scene, scene.test_indices) == evaluated + shifted
    sets = [view.test_set for view in scene.views if view.is_test]
    assert sets == ["held-out"] * 2 + ["raised"] * 2 + ["tilted"] * 2
    assert_photos_match_views(scene)

    write_colmap_scene(tmp_path / "train_other")
    with pytest.raises(ValueError, match="several training scenes"):
        load_scene(tmp_path)


def test_eval_inside_a_word_is_no_split(tmp_path):
    write_colmap_scene(tmp_path, make_shots(["a.png", "medieval.png", "z.png"]))
    assert load_scene(tmp_path).test_indices == [0]


def test_horizon_gs(tmp_path):
    paths = [f"{kind}/cam/{index:02}.png" for kind in ("aerial", "street") for index in range(17)]
    write_colmap_scene(tmp_path, make_shots(paths, near=17))
    assert load_scene(tmp_path).test_indices == [0, 8, 16, 24, 32]
    (tmp_path / "masks").mkdir()
    (tmp_path / "depths").mkdir()
    scene = load_scene(tmp_path)
    assert names(scene, scene.test_indices) == ["aerial/cam/00.png", "street/cam/15.png"]
    assert "HorizonGS" in scene.split
    assert [view.test_set for view in scene.views if view.test_set] == ["aerial", "street"]
    assert_photos_match_views(scene)


def test_matrix_city_merged(tmp_path):
    folder = tmp_path / "merge/pose/block_small"
    for split in ("train", "test"):
        frames = []
        for kind, camera in (("aerial", make_camera(48, 27)), ("street", make_camera(25, 25))):
            shots = make_shots(["0000.png", "0001.png"], near=2 * (kind == "street"), camera=camera)
            write_images(tmp_path / kind / split, shots)
            frames += transforms_document(shots, f"../../../{kind}/{split}/")["frames"]
        for frame in frames:
            frame["transform_matrix"][3] = [0, 0, 0, 0.01]
        document = {"camera_model": "SIMPLE_PINHOLE", "frames": frames}
        write_json(folder / f"transforms_{split}.json", document)
    scene = load_scene(folder)
    assert [view.is_test for view in scene.views] == ["/test/" in name for name in names(scene)]
    assert [view.test_set for view in scene.views if view.is_test] == ["aerial"] * 2 + [
        "street"
    ] * 2
    assert (scene.poses[:, 3] == (0, 0, 0, 1)).all()
    assert_photos_match_views(scene)


def test_matrix_city_raw_block(tmp_path):
    shots = make_shots(["0003.png", "0017.png"])
    write_images(tmp_path, shots)
    frames = [
        {"frame_index": index, "rot_mat": (shot.pose * (0.01, -0.01, -0.01, 1)).tolist()}
        for index, shot in zip((3, 17), shots, strict=True)
    ]
    document = {"camera_angle_x": 2 * math.atan(0.5 / 1.1), "frames": frames}
    scene = load_scene(write_json(tmp_path / "transforms.json", document))
    np.testing.assert_allclose(scene.poses, [shot.pose for shot in shots], atol=1e-12)
    assert_photos_match_views(scene)


def test_test_txt_names_the_test_views(tmp_path):
    path = write_colmap_scene(tmp_path) / "sparse/0/test.txt"
    path.write_bytes("\ufefffar_01.png\r\nnear_00\r\n\r\n".encode())
    assert load_scene(tmp_path).test_indices == [1, 7]
    path.write_text("far_99.png")
    with pytest.raises(ValueError, match=r"test\.txt: names far_99\.png"):
        load_scene(tmp_path)


def test_path_that_holds_no_scene(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent: no such scene"):
        load_scene(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="not a scene: expected a COLMAP model"):
        load_scene(tmp_path)
