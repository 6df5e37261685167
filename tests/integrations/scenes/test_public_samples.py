import numpy as np
import pycolmap
import pytest

from gradsurgery_integrations.scenes import load_scene


def project(view, points):
    local = (points - view.camera_to_world[:3, 3]) @ view.camera_to_world[:3, :3]
    pixels = local @ view.intrinsics.T
    pixels = pixels[:, :2] / pixels[:, 2:]
    inside = (local[:, 2] > 0) & ((pixels > 0) & (pixels < (view.width, view.height))).all(axis=1)
    return pixels, inside


@pytest.mark.parametrize(
    ("path", "views", "points"),
    [
        ("formats/colmap/txt_simple_pinhole", 4, 1039),
        ("formats/colmap/txt_rigs_frames", 4, 1039),
        ("formats/colmap/txt_unsorted_simple_radial", 3, 2),
        ("formats/colmap/bin_legacy", 4, 1465),
        ("formats/transforms/ngp_fox", 67, 0),
        ("formats/transforms/backslashes", 46, 0),
        ("formats/transforms/blender_noext", 2, 0),
        ("formats/transforms/per_frame_ply", 1, 100),
        ("matrixcity_poses", 807, 0),
        ("garden_poses/cameras.json", 185, 0),
        ("ultrra_poses", 348, 0),
    ],
)
def test_well_formed_sample_loads(shared_data, path, views, points):
    scene = load_scene(shared_data / path, with_images=False)
    assert (len(scene.views), len(scene.points)) == (views, points)
    if points:
        seen = np.any([project(view, scene.points)[1] for view in scene.views], axis=0)
        assert seen.mean() > 0.95


@pytest.mark.parametrize("name", ["txt_simple_pinhole", "txt_rigs_frames", "bin_legacy"])
def test_points_project_onto_their_keypoints(shared_data, name):
    folder = shared_data / "formats/colmap" / name
    model = pycolmap.Reconstruction(folder)
    for view in load_scene(folder, with_images=False).views:
        keypoints = model.find_image_with_name(view.name).get_observation_points2D()
        pixels, _ = project(view, np.array([model.points3D[k.point3D_id].xyz for k in keypoints]))
        assert np.median(np.linalg.norm(pixels - [k.xy for k in keypoints], axis=1)) < 1


@pytest.mark.parametrize("name", ["blender_noext", "per_frame_ply"])
def test_rgba_sample_looks_at_its_object(shared_data, name):
    scene = load_scene(shared_data / "formats/transforms" / name)
    pixels, inside = project(scene.views[0], np.zeros((1, 3)))
    np.testing.assert_allclose(pixels, [[25, 25]], atol=0.01)
    assert inside.all()
    assert scene.photo(0).alpha[25, 25] > 0.9 > scene.photo(0).alpha[0, 0]


@pytest.mark.parametrize("name", ["courtyard", "brighton"])
def test_points_have_the_colour_of_the_pixel_they_fall_on(shared_data, name):
    scene, errors = load_scene(shared_data / name), []
    model = pycolmap.Reconstruction(shared_data / name / "sparse/0")
    for index, view in list(enumerate(scene.views))[::2]:
        keypoints = model.find_image_with_name(view.name).get_observation_points2D()
        points = [model.points3D[keypoint.point3D_id] for keypoint in keypoints]
        pixels, inside = project(view, np.array([point.xyz for point in points]))
        x, y = pixels[inside].astype(int).T
        colors = np.array([point.color for point in points])[inside] / 255
        errors.append(np.abs(scene.photo(index).rgb.numpy()[y, x] - colors))
    assert np.median(np.concatenate(errors)) < 12 / 255


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("txt_opencv_fisheye_commas", r"images\.txt: line \d+: .*separated by spaces"),
        (
            "txt_pinhole_id0_inconsistent_tracks",
            r"images\.txt: .*announces 12 records and it holds 3",
        ),
    ],
)
def test_malformed_sample_is_refused(shared_data, name, message):
    with pytest.raises(ValueError, match=message):
        load_scene(shared_data / "formats/colmap" / name, with_images=False)
