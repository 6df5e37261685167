import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from gradsurgery_integrations.city import write_city
from gradsurgery_integrations.runs.filming.flight import fly
from gradsurgery_integrations.runs.filming.route import find_route
from gradsurgery_integrations.runs.surroundings import Surroundings
from tests.integrations.training.tiny_scene import load, write_scene


def flight(capture, frames=360):
    place = Surroundings(capture)
    views = fly(find_route(place, 6.0), frames, (64, 48), capture.frame.radius)
    return np.array([view.camera_to_world for view in views]), place.up


def test_the_flight_comes_down_from_the_air_to_the_street_without_a_jolt(tmp_path):
    write_city(tmp_path, width=20, height=14, aerial_views=60, street_views=30)
    capture = load(tmp_path)
    poses, up = flight(capture)
    heights, real = poses[:, :3, 3] @ up, capture.scene.poses[:, :3, 3] @ up
    street, air = (real[cameras] for cameras in capture.regimes.groups.values())
    assert heights[0] >= air.min() - 0.1
    assert heights[-1] <= street.max() + 0.1
    assert heights.min() >= street.min() - 0.1

    steps = np.diff(poses[:, :3, 3], axis=0)
    assert np.linalg.norm(np.diff(steps, axis=0), axis=1).max() < 0.1 * np.abs(steps).max()
    rotations = Rotation.from_matrix(poses[:, :3, :3])
    assert np.degrees((rotations[:-1].inv() * rotations[1:]).magnitude()).max() < 2
    assert np.abs(poses[:, :3, 0] @ up).max() < 0.2  # the horizon stays level
    assert steps[-40:].sum(axis=0) @ poses[-20, :3, 2] > 0  # and the street is driven forwards


@pytest.mark.parametrize("heights", [(1.0,) * 9, (1.0,) * 3, (1.0,) * 8 + (9.0,) * 2], ids=len)
def test_any_capture_has_a_flight_among_its_cameras(tmp_path, heights):
    capture = load(write_scene(tmp_path, heights=heights), score_grouping="median")
    positions = flight(capture, frames=20)[0][:, :3, 3]
    assert np.ptp(positions, axis=0).max() > 0.1
    assert np.abs(positions[:, :2]).max() < 1.5
    assert 0.9 < positions[:, 2].min() <= positions[:, 2].max() < max(heights) + 0.1
