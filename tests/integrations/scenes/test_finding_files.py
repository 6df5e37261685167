"""Photos that are elsewhere, renamed or gone, and files of other kinds."""

import json
import shutil

import numpy as np
import pytest

from gradsurgery_integrations.scenes import load_scene
from tests.integrations.scenes.checks import assert_photos_match_views, assert_same_scene, names
from tests.integrations.scenes.writers import (
    make_shots,
    transforms_document,
    write_colmap_scene,
    write_images,
    write_json,
    write_model,
    write_transforms_scene,
)

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 128\n"
either_format = pytest.mark.parametrize("write", [write_colmap_scene, write_transforms_scene])


@either_format
@pytest.mark.parametrize(
    "pattern",
    [
        "{stem}.png",
        "Images/{upper}.PNG",
        "images/{stem}.jpeg",
        "images/{stem}.png.jpg",
        "input/{stem}.png",
        "undistorted/images/{stem}.png",
        ".geometry/{stem}.png",
    ],
)
def test_photos_are_found(tmp_path, write, pattern):
    clean = load_scene(write(tmp_path))
    shutil.move(tmp_path / "images", tmp_path / "depths")  # the same names, and not the photos
    shots = make_shots()
    for shot in shots:
        shot.name = pattern.format(stem=shot.name[:-4], upper=shot.name[:-4].upper())
    write_images(tmp_path, shots)
    scene = load_scene(tmp_path)
    assert_same_scene(scene, clean)
    assert not any("depths" in source.image.path for source in scene.sources)
    assert_photos_match_views(scene, tolerance=0.06)


@pytest.mark.parametrize(
    ("model", "photos", "named"),
    [
        (".", ".", "."),
        ("sparse/0", "sparse/0", "."),
        ("sparse/0", ".", "sparse/0"),
        ("m", ".", "m"),
    ],
)
def test_photos_beside_the_model(tmp_path, model, photos, named):
    write_model(tmp_path / model, make_shots())
    write_images(tmp_path / photos, make_shots())
    assert_photos_match_views(load_scene(tmp_path / named))


def test_two_folders_that_could_be_the_photos_are_named(tmp_path):
    write_model(tmp_path / "sparse/0", make_shots())
    for folder in ("input", "sharpened"):
        write_images(tmp_path / folder, make_shots())
    with pytest.raises(FileNotFoundError, match="in input/ and sharpened/"):
        load_scene(tmp_path)
    assert_photos_match_views(load_scene(tmp_path / "sparse/0", images=tmp_path / "input"))


@either_format
def test_missing_and_unreadable_photos_are_left_out_in_one_line(tmp_path, write):
    whole = load_scene(write(tmp_path))
    (tmp_path / "images/far_03.png").unlink()
    (tmp_path / "images/near_03.png").write_bytes(b"")
    scene = load_scene(tmp_path)
    assert list(scene.left_out) == names(whole, [3, 10])
    assert names(scene, scene.test_indices) == names(whole, whole.test_indices)
    (note,) = scene.notes
    assert all(name in note for name in scene.left_out)
    assert_photos_match_views(scene)
    for path in tmp_path.glob("images/far_*"):
        path.unlink()
    with pytest.raises(FileNotFoundError, match=r"far_00\.png: image not found \(8 of .* 12"):
        load_scene(tmp_path)
    assert len(load_scene(tmp_path, with_images=False).views) == 12


def test_a_missing_photo_is_not_replaced_by_another_views(tmp_path):
    write_colmap_scene(tmp_path, make_shots(["a.jpg", "a.png", "b.png", "c.png"]))
    (tmp_path / "images/a.jpg").unlink()
    assert list(load_scene(tmp_path).left_out) == ["a.jpg"]


def test_test_poses_without_photos_give_way_to_every_8th_view(tmp_path):
    write_images(tmp_path / "train", make_shots())
    for split, shots in (("train", make_shots()), ("test", make_shots(far=25))):
        write_json(tmp_path / f"transforms_{split}.json", transforms_document(shots, f"{split}/"))
    scene = load_scene(tmp_path)
    assert names(scene) == [f"train/{shot.name}" for shot in make_shots()]
    assert (scene.test_indices, scene.split) == ([0, 8], "every 8th view by name")


def test_a_scene_one_folder_down_is_found_unless_there_are_several(tmp_path):
    inner = load_scene(write_transforms_scene(tmp_path / "room"))
    assert_same_scene(load_scene(tmp_path), inner)
    write_colmap_scene(tmp_path / "garden")
    with pytest.raises(ValueError, match="name one of garden, room"):
        load_scene(tmp_path)


@pytest.mark.parametrize(
    ("write", "options", "files"),
    [
        (write_colmap_scene, {}, "sparse/0/points3D.bin"),
        (write_colmap_scene, {"binary": False}, "sparse/0/images.txt"),
        (write_colmap_scene, {}, "images/*"),
        (write_transforms_scene, {}, "transforms.json"),
        (write_transforms_scene, {}, "init.ply"),
    ],
)
def test_git_lfs_pointers_are_named(tmp_path, write, options, files):
    write(tmp_path, **options)
    for path in list(tmp_path.glob(files)) or [tmp_path / files]:
        path.write_text(LFS_POINTER)
    with pytest.raises(ValueError, match="git lfs pull"):
        load_scene(tmp_path)


OPENSFM_CAMERAS = {"v2 unknown": {"projection_type": "perspective", "width": 32, "focal": 0.8}}


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("poses_bounds.npy", None, "LLFF"),
        (
            "a.xml",
            '<?xml version="1.0"?>\n<document version="2.0">\n<chunk label="a">',
            "Metashape",
        ),
        ("reconstruction.json", json.dumps([{"cameras": OPENSFM_CAMERAS, "shots": {}}]), "OpenSfM"),
        ("cameras.json", json.dumps(OPENSFM_CAMERAS), "OpenSfM"),
        ("model.nvm", "NVM_V3\n", "VisualSfM"),
    ],
)
def test_formats_that_are_not_read_are_named(tmp_path, name, content, kind):
    if content is None:
        np.save(tmp_path / name, np.zeros((3, 17)))
    else:
        (tmp_path / name).write_text(content)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(ValueError, match=f"{name}: this is .*{kind}.*export a COLMAP model"):
            load_scene(path)
