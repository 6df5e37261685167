import csv
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from gradsurgery_integrations.cameras import METHODS, split_cameras
from tests.integrations.cameras import captures
from tests.integrations.cameras.layouts import (
    agrees,
    disguised,
    facing,
    generate,
    heading,
    line,
    orbit,
    shots,
    survey,
    walk,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

KINDS = {**captures.HYBRID, **captures.SINGLE}
# Positions cannot settle these, or settle them only most of the time; the docs give the rates.
NEED_ORIENTATIONS = {
    "rolling_hills_under_a_flight",
    "one_ground_in_twenty",
    "a_dozen_cameras",
    "two_surveys_at_nearly_one_height",
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("kind", KINDS)
def test_generated_captures(kind):
    truth, poses, depths = generate(KINDS[kind], seed=0)
    assert agrees(split_cameras(poses).labels, truth)
    assert agrees(split_cameras(poses, depths=depths).labels, truth)
    if kind not in NEED_ORIENTATIONS:
        assert agrees(split_cameras(poses[:, :3, 3]).labels, truth)


@pytest.mark.parametrize("kind", ["hybrid_with_strays", "drone_at_mixed_heights", "three_heights"])
def test_the_frame_of_the_world_changes_no_label(kind, rng):
    poses = KINDS[kind](rng).poses
    moved = disguised(rng, poses)[0]
    for part in (np.s_[:], np.s_[:, :3, 3]):
        assert np.array_equal(split_cameras(moved[part]).labels, split_cameras(poses[part]).labels)


def test_a_result_explains_itself(rng):
    regimes = split_cameras(captures.block(rng, 100, 50, height=80).poses)
    assert regimes.hybrid
    assert regimes.names == ("near", "far")
    assert regimes.reason.startswith("50 cameras are about 78")
    assert regimes.bimodality > 0.95
    assert regimes.up == pytest.approx([0, 0, 1], abs=0.02)

    regimes = split_cameras(captures.hemisphere(rng).poses)
    assert (regimes.hybrid, regimes.names) == (False, ("all",))
    assert "do not fall into distinct groups" in regimes.reason


def test_noiseless_lines_with_tied_heights(rng):
    street = shots(rng, np.linspace([0, 0, 2], [500, 0, 2], 200), heading(np.zeros(200), 0), 12)
    air = shots(rng, np.linspace([0, 30, 80], [500, 30, 80], 40), heading(np.zeros(40), -70), 85)
    cameras = street + air.labelled(1)
    assert np.array_equal(split_cameras(cameras.poses).labels, cameras.labels)
    placeholders = np.tile(np.eye(4), (240, 1, 1))
    placeholders[:, :3, 3] = cameras.positions
    assert np.array_equal(split_cameras(placeholders).labels, cameras.labels)


def test_portrait_photos(rng):
    cameras = captures.block(rng, 200, 40)
    cameras = replace(cameras, rolls=np.where(cameras.labels == 0, np.pi / 2, 0))
    assert np.array_equal(split_cameras(cameras.poses).labels, cameras.labels)


def test_a_street_that_sees_as_far_as_the_drone_is_still_its_own_regime(rng):
    ground = facing(rng, rng.uniform([-100, -100, 1.5], [100, 100, 2], (200, 3)))
    cameras = ground + facing(rng, rng.uniform([-80, -80, 50], [80, 80, 60], (50, 3))).labelled(1)
    for depths in (None, cameras.depths):
        assert np.array_equal(split_cameras(cameras.poses, depths=depths).labels, cameras.labels)


def test_a_rig_that_faces_both_walls_and_road_is_one_regime(rng):
    stations = np.repeat(np.linspace([0, 0, 2], [300, 0, 2], 60), 4, axis=0)
    rig = shots(rng, stations, heading(np.arange(240) * np.pi / 2, 0), np.tile([30, 8], 120))
    assert not split_cameras(rig.poses, depths=rig.depths).hybrid


def test_storeys_are_one_regime(rng):
    storey = shots(
        rng,
        rng.uniform([0, 0, 1.4], [30, 20, 1.7], (100, 3)),
        heading(rng.uniform(0, 7, 100), 0),
        4,
    )
    assert not split_cameras((storey + storey.moved([0, 0, 3.2])).poses).hybrid


def test_close_ups_under_a_drone_make_a_third_regime(rng):
    wide, air = orbit(rng, 60, 20, 1.5).labelled(1), survey(rng, 80, 200, 120).labelled(2)
    cameras = orbit(rng, 30, 3, 1.5) + wide + air
    regimes = split_cameras(cameras.poses, depths=cameras.depths)
    assert regimes.names == ("near", "mid", "far")
    assert np.array_equal(regimes.labels, cameras.labels)


def test_depths_come_from_points_and_ignore_hidden_ones(rng):
    def wall(y, count):
        return rng.uniform([-150, y, -30], [150, y, 30], (count, 3))

    x = np.concatenate([np.linspace(-90, -10, 30), np.linspace(10, 90, 30)])
    positions = np.column_stack([x, np.where(x < 0, -12, -50), np.zeros(60)])
    poses = shots(rng, positions, heading(np.full(60, np.pi / 2), 0), 1).poses
    regimes = split_cameras(poses, points=np.vstack([wall(0, 4000), wall(200, 4000)]))
    assert np.array_equal(regimes.labels, x > 0)
    assert "4.2 times" in regimes.reason


def test_cameras_without_a_depth_follow_their_neighbours(rng):
    cameras = walk(rng, 80, line(100), 3) + walk(rng, 80, line(100, 300), 40).labelled(1)
    depths = [None if i % 9 == 0 else depth for i, depth in enumerate(cameras.depths)]
    assert np.array_equal(split_cameras(cameras.poses, depths=depths).labels, cameras.labels)


def test_a_hundred_thousand_cameras_are_all_labelled(rng):
    cameras = captures.block(rng, 95_000, 5_000)
    assert np.array_equal(split_cameras(cameras.poses).labels, cameras.labels)


@given(
    arrays(
        float, st.tuples(st.integers(2, 30), st.just(3), st.just(4)), elements=st.integers(-2, 2)
    ),
    st.sampled_from(METHODS),
    st.booleans(),
)
def test_degenerate_cameras_get_valid_labels(poses, method, oriented):
    depths = 3 + poses[:, 0, 0] if method == "depth" else None
    regimes = split_cameras(poses if oriented else poses[:, :, 3], method, depths=depths)
    assert len(regimes.labels) == len(poses)
    assert set(regimes.labels) == set(range(len(regimes.names)))


@pytest.mark.parametrize(
    ("folder", "near", "far", "recall"),
    [
        ("matrixcity_poses", "street", "aerial", 1),
        ("ultrra_poses", "ground", "aerial", 0.95),  # these labels are model-labelled
        ("courtyard", "fountain", "castle", 1),
        ("garden_poses", None, None, None),
        ("brighton", None, None, None),
    ],
)
def test_public_captures(shared_data, rng, folder, near, far, recall):
    pytest.importorskip("pycolmap")
    from gradsurgery_integrations.scenes import load_scene

    scene = load_scene(shared_data / folder, with_images=False)
    found = split_cameras(scene.poses, depths=scene.depths).labels
    poses, _, points = disguised(rng, scene.poses, points=scene.points)
    assert np.array_equal(split_cameras(poses, points=points).labels, found)
    assert found.max() == (near is not None)
    if near is not None:
        with (shared_data / folder / "labels.csv").open() as file:
            known = dict(csv.reader(file))
        truth = np.array([known.get(view.name) for view in scene.views])
        assert np.mean(found[truth == near] == 0) >= recall
        assert np.mean(found[truth == far] == 1) >= recall
