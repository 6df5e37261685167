"""Assertions about scenes made by `writers`."""

import numpy as np
from scipy.ndimage import binary_erosion

from tests.integrations.scenes.writers import make_camera, render


def photo_error(scene, index):
    """The largest difference between a photo and what its view's pinhole should see."""
    view, photo = scene.views[index], scene.photo(index)
    camera = make_camera(view.width, view.height)
    camera.params = view.intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]]
    error = np.abs(photo.rgb.numpy() - render(view.camera_to_world, camera)).max(axis=2)
    if photo.mask is not None:
        error = error * binary_erosion(photo.mask.numpy())
    return error[2:-2, 2:-2].max()  # resampling has no neighbours beyond an edge


def assert_photos_match_views(scene, tolerance=0.015):
    for index, view in enumerate(scene.views):
        assert photo_error(scene, index) < tolerance, view.name


def assert_same_scene(first, second):
    assert names(first) == names(second)
    assert first.test_indices == second.test_indices
    np.testing.assert_allclose(first.poses, second.poses, atol=1e-9)
    np.testing.assert_array_equal(first.points, second.points)
    for a, b in zip(first.views, second.views, strict=True):
        np.testing.assert_allclose(a.intrinsics, b.intrinsics)


def names(scene, indices=None):
    return [scene.views[i].name for i in (range(len(scene.views)) if indices is None else indices)]
