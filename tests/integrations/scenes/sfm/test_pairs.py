import numpy as np

from gradsurgery_integrations.scenes.sfm.pairs import pairs_by_appearance, pairs_by_pose


def test_cameras_are_paired_with_neighbours_that_face_their_way():
    poses = np.tile(np.eye(4), (2000, 1, 1))
    poses[:, 0, 3] = np.arange(2000) // 2
    poses[1::2, :3, :3] = np.diag([-1, 1, -1])  # a rig of two, back to back
    pairs = set(pairs_by_pose(poses))
    assert {(i, i + 2) for i in range(1998)} <= pairs
    assert all((a - b) % 2 == 0 for a, b in pairs)
    assert len(pairs) <= 12 * 2000


def test_photos_of_one_place_are_paired_whatever_their_order():
    rng = np.random.default_rng(0)
    places = rng.integers(0, 200, (100, 300, 128))
    photos = [(places[i % 100] + rng.integers(0, 20, (300, 128))).astype("u1") for i in range(200)]
    photos[7] = photos[7][:0]  # a photo without features
    pairs = set(pairs_by_appearance(200, lambda indices: (photos[i] for i in indices)))
    assert {(i, i + 100) for i in range(100) if i != 7} <= pairs
    assert len(pairs) <= 31 * 200


def test_photos_without_any_features_are_paired_by_name():
    pairs = pairs_by_appearance(70, lambda indices: (np.zeros((0, 128), "u1") for _ in indices))
    assert {b - a for a, b in pairs} == {1, 2, 3, 5, 8}
