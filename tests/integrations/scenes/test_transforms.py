import json
import math
import re

import numpy as np
import pytest
from PIL import Image

from gradsurgery_integrations.scenes import load_scene
from tests.integrations.scenes.checks import assert_photos_match_views, assert_same_scene, names
from tests.integrations.scenes.writers import (
    ground_color,
    ground_points,
    make_camera,
    make_shots,
    transforms_document,
    write_images,
    write_json,
    write_model,
    write_transforms_scene,
)

ANGLE_X = 2 * math.atan(0.5 / 1.1)


def poses_only(shots, prefix="images/"):
    frames = transforms_document(shots, prefix)["frames"]
    return [{key: frame[key] for key in ("file_path", "transform_matrix")} for frame in frames]


def ply_bytes(points, encoding="binary_little_endian", color_type="uchar"):
    header = [f"ply\nformat {encoding} 1.0\nelement vertex {len(points)}"]
    header += [f"property double {axis}" for axis in "xyz"]
    header += [f"property {color_type} {channel}" for channel in ("red", "green", "blue")]
    order = ">" if "big" in encoding else "<"
    kind, white = {"uchar": ("u1", 255), "ushort": ("u2", 65535), "float": ("f4", 1)}[color_type]
    rows = np.zeros(len(points), [("xyz", order + "f8", 3), ("rgb", order + kind, 3)])
    rows["xyz"], rows["rgb"] = points, ground_color(points) * white
    body = rows.tobytes()
    if encoding == "ascii":
        lines = (" ".join(map(str, [*xyz, *rgb])) + "\n" for xyz, rgb in rows)
        body = "".join(lines).encode()
    return "\n".join([*header, "end_header\n"]).encode() + body


def test_per_frame_intrinsics_override_shared_ones(tmp_path):
    shots = make_shots()
    shots[3].camera = make_camera(20, 36)
    scene = load_scene(write_transforms_scene(tmp_path, shots, fl_x=5, w=7, h=7))
    np.testing.assert_allclose(scene.poses, [shot.pose for shot in shots], atol=1e-12)
    assert (scene.views[3].width, scene.views[3].height) == (20, 36)
    assert scene.test_indices == [0, 8]
    assert_photos_match_views(scene)


def test_blender_takes_size_from_images_and_prefers_test_to_val(tmp_path):
    shots = make_shots(["r_0.png", "r_1.png"])
    for split in ("train", "val", "test"):
        write_images(tmp_path / split, shots)
        frames = poses_only(shots, f"./{split}/")
        for frame in frames:
            frame["file_path"] = frame["file_path"].removesuffix(".png")
        document = {"camera_angle_x": ANGLE_X, "frames": frames}
        write_json(tmp_path / f"transforms_{split}.json", document)
    scene = load_scene(tmp_path)
    assert names(scene, scene.test_indices) == ["test/r_0", "test/r_1"]
    assert names(scene, scene.train_indices) == ["train/r_0", "train/r_1"]
    assert_photos_match_views(scene)
    assert names(load_scene(tmp_path / "transforms_val.json")) == ["val/r_0", "val/r_1"]
    (tmp_path / "transforms_test.json").unlink()
    scene = load_scene(tmp_path)
    assert names(scene, scene.test_indices) == ["val/r_0", "val/r_1"]


@pytest.mark.parametrize(
    ("model", "distortion", "fields"),
    [
        ("OPENCV", (-0.3, 0.1, 0.03, -0.02), {"k1": -0.3, "k2": 0.1, "p1": 0.03, "p2": -0.02}),
        ("OPENCV", (-0.3, 0, 0.03, 0), {"distortion_params": [-0.3, 0, 0, 0, 0.03, 0]}),
        ("FULL_OPENCV", (0, 0, 0, 0, 2, 0, 0, 0), {"k3": 2}),
        ("FULL_OPENCV", (0, 0, 0, 0, 0, 0.3, 0, 0), {"camera_model": "FULL_OPENCV", "k4": 0.3}),
        ("OPENCV_FISHEYE", (0.1, 0, 0, 0), {"is_fisheye": True, "k1": 0.1}),
        ("OPENCV_FISHEYE", (0, 0, 0, 0), {"camera_model": "OPENCV_FISHEYE"}),
    ],
)
def test_distortion_fields(tmp_path, model, distortion, fields):
    shots = make_shots(near=0, far=1, camera=make_camera(64, 48, model, distortion))
    assert_photos_match_views(load_scene(write_transforms_scene(tmp_path, shots, **fields)))


def test_nerfstudio_k4_is_the_eighth_order_radial_term(tmp_path):
    shots = make_shots(near=0, far=1, camera=make_camera(200, 2))
    write_transforms_scene(tmp_path, shots, k4=-50)
    ramp = np.tile(np.arange(200, dtype=np.uint8), (2, 1))
    Image.fromarray(ramp).save(tmp_path / "images/far_00.png")
    x = (np.arange(200) - 99.5) / 220
    found = load_scene(tmp_path).photo(0).rgb[0, :, 0] * 255
    np.testing.assert_allclose(found, 220 * x * (1 - 50 * x**8) + 99.5, atol=0.51)


def test_nerfstudio_lists_and_masks(tmp_path):
    shots = make_shots(near=0, far=4)
    paths = [f"images/{shot.name}" for shot in shots]
    document = transforms_document(shots) | {"train_filenames": paths[:2]}
    document |= {"val_filenames": paths[2:3], "test_filenames": ["./" + paths[3]]}
    document["frames"][1]["mask_path"] = "m.png"
    write_images(tmp_path / "images", shots)
    write_json(tmp_path / "transforms.json", document)
    assert "m.png: mask of images/far_01.png" in load_scene(tmp_path).left_out[paths[1]]
    keep = np.tri(24, 32, dtype=bool)
    Image.fromarray(keep).save(tmp_path / "m.png")
    scene = load_scene(tmp_path)
    assert names(scene, scene.train_indices) == paths[:2]
    assert names(scene, scene.test_indices) == paths[3:]
    np.testing.assert_array_equal(scene.photo(1).mask, keep)
    write_json(tmp_path / "transforms.json", document | {"test_filenames": ["other.png"]})
    with pytest.raises(ValueError, match=r"'test_filenames' names other\.png"):
        load_scene(tmp_path)


def test_applied_transform_moves_colmap_points_but_not_ply_points(tmp_path):
    applied = [[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 2]]
    write_transforms_scene(tmp_path, applied_transform=applied)
    write_model(tmp_path / "colmap/sparse/0", make_shots())
    x, y, z = ground_points().T
    np.testing.assert_allclose(load_scene(tmp_path).points.T, [x, z, 2 - y], atol=1e-6)
    write_transforms_scene(tmp_path, applied_transform=applied, ply_file_path="cloud.ply")
    with pytest.raises(FileNotFoundError, match=r"cloud\.ply: missing"):
        load_scene(tmp_path)
    (tmp_path / "cloud.ply").write_bytes(ply_bytes(ground_points()))
    np.testing.assert_allclose(load_scene(tmp_path).points, ground_points(), atol=1e-6)


@pytest.mark.parametrize("color_type", ["uchar", "ushort", "float"])
@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_points(tmp_path, encoding, color_type):
    path = write_transforms_scene(tmp_path, make_shots(near=1, far=1)) / "points3d.ply"
    points = ground_points(5)
    whole = ply_bytes(points, encoding, color_type)
    path.write_bytes(whole)
    scene = load_scene(tmp_path)
    np.testing.assert_allclose(scene.points, points, atol=1e-6)
    np.testing.assert_allclose(scene.colors, ground_color(points), atol=1 / 255)
    for size in range(0, len(whole) - 12, 5):  # a cut inside the last number of a text is unseen
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"points3d\.ply: truncated"):
            load_scene(tmp_path)


def test_trained_gaussians_give_their_base_colours(tmp_path):
    fields = "".join(
        f"property float {name}\n" for name in ["x", "y", "z", "f_dc_0", "f_dc_1", "f_dc_2"]
    )
    header = f"ply\nformat ascii 1.0\nelement vertex 1\n{fields}end_header\n"
    (write_transforms_scene(tmp_path) / "init.ply").write_text(header + "1 2 3 -1 0 9\n")
    scene = load_scene(tmp_path)
    np.testing.assert_allclose(scene.colors, [[0.2179, 0.5, 1]], atol=1e-4)
    assert "trained Gaussians" in scene.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_as_windows_saves_it(tmp_path, encoding):
    shots = make_shots(["été/1.png", "東京/1.png"])
    clean = load_scene(write_transforms_scene(tmp_path, shots))
    path = tmp_path / "transforms.json"
    text = path.read_text("utf-8").replace("images/", "./images/").replace("/", "\\\\")
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_same_scene(load_scene(tmp_path), clean)


@pytest.mark.parametrize("prefix", ["C:\\data\\room\\images\\", "/home/x/images/", "room/images/"])
def test_paths_from_another_machine(tmp_path, prefix):
    write_transforms_scene(tmp_path)
    write_json(tmp_path / "transforms.json", transforms_document(make_shots(), prefix))
    assert_photos_match_views(load_scene(tmp_path))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"transform_matrix": np.full((4, 4), np.nan).tolist()}, "not finite"),
        ({"transform_matrix": [[1, 0, 0, None], [0, 1, 0, 0], [0, 0, 1, 0]]}, "not finite"),
        ({"transform_matrix": np.diag([1, 1, -1, 1]).tolist()}, "mirrored"),
        ({"transform_matrix": np.diag([1, 2, 1, 1]).tolist()}, "stretched"),
        ({"transform_matrix": [[1, 2], [3]]}, "must be 4 x 4 or 3 x 4"),
        ({"fl_x": "wide"}, "'fl_x' must be a number"),
        ({"fl_x": 0}, "positive size and focal length"),
        ({"fl_x": None, "fl_y": None}, "no focal length"),
        ({"fl_x": None, "camera_angle_x": 60}, "radians"),
        ({"camera_model": "FISHEYE624"}, "unknown camera_model"),
        ({"fl_x": None, "fl_y": None, "fx": 1.1}, "too short to be in pixels"),
        ({"orthographic": True}, "not supported"),
    ],
)
def test_bad_frame_is_named_with_its_cause(tmp_path, change, cause):
    document = transforms_document(make_shots())
    document["frames"][2] |= change
    scene = load_scene(write_json(tmp_path / "transforms.json", document), with_images=False)
    assert len(scene.views) == 11
    assert re.search(rf"transforms\.json: .*far_02\.png.*{cause}", scene.notes[0])
    for frame in document["frames"][:7]:
        frame |= change
    with pytest.raises(ValueError, match=rf"transforms\.json: .*far_00\.png.*{cause}.*7 of"):
        load_scene(write_json(tmp_path / "transforms.json", document), with_images=False)


FOCAL, MATRIX = 35.2, [[35.2, 0, 16], [0, 35.2, 12], [0, 0, 1]]


@pytest.mark.parametrize("per_frame", [False, True])
@pytest.mark.parametrize(
    "lens",
    [
        {"fx": FOCAL, "fy": FOCAL},
        {"focal_x": FOCAL},
        {"focalLength": FOCAL},
        {"focal_length": 2.2, "sensor_width": 2},
        {"x_fov": math.degrees(ANGLE_X)},
        {"y_fov": math.degrees(2 * math.atan(12 / FOCAL))},
        {"FovX": ANGLE_X},
        {"fov_x": math.degrees(ANGLE_X)},
        {"K": MATRIX},
        {"intrinsics": np.ravel(MATRIX, order="F").tolist()},
        {"fl_x": FOCAL, "focal_length": 4.5, "camera_angle_y": 1},
    ],
    ids=lambda lens: "-".join(lens),
)
def test_spellings_of_the_focal_length(tmp_path, lens, per_frame):
    frames = [frame | (lens if per_frame else {}) for frame in poses_only(make_shots())]
    shared = {"fl_x": 99, "fl_y": 99} if per_frame else lens
    write_json(tmp_path / "transforms.json", {"frames": frames, "width": 32, "H": 24} | shared)
    scene = load_scene(tmp_path, with_images=False)
    np.testing.assert_allclose(scene.views[5].intrinsics, MATRIX)


@pytest.mark.parametrize(
    "text",
    ["", '{"frames": [{"file_', "{}", "[]", "3", '{"frames": []}', '{"frames": [1]}', "[{}]"],
)
def test_file_that_is_not_a_scene(tmp_path, text):
    (tmp_path / "transforms.json").write_text(text)
    with pytest.raises(ValueError, match=r"transforms\.json: "):
        load_scene(tmp_path)


def test_inria_cameras_give_poses_without_images(tmp_path):
    shots = make_shots()
    cameras = [
        {"img_name": s.name[:-4], "width": 32, "height": 24, "fx": 35.2, "fy": 35.2}
        | {"position": s.pose[:3, 3].tolist(), "rotation": s.pose[:3, :3].round(4).tolist()}
        for s in shots
    ]
    (tmp_path / "cameras.json").write_text(json.dumps(cameras))
    scene = load_scene(tmp_path, with_images=False, downscale=2)
    np.testing.assert_allclose(scene.poses, [shot.pose for shot in shots], atol=2e-4)
    np.testing.assert_allclose(np.linalg.det(scene.poses), 1, atol=1e-12)
    np.testing.assert_allclose(scene.views[0].intrinsics, [[17.6, 0, 8], [0, 17.6, 6], [0, 0, 1]])
    with pytest.raises(ValueError, match="with_images=True"):
        scene.photo(0)
