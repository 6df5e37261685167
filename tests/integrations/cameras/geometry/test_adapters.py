"""Stand-ins that store a pose the way each trainer's camera class does."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gradsurgery_integrations.cameras import AltitudeBalancedSampler, poses_of
from tests.integrations.cameras import captures

CAMERAS = captures.block(np.random.default_rng(0), 40, 20)
POSES = CAMERAS.poses
TRAIN = np.flatnonzero(np.arange(60) % 8)
PARSER = SimpleNamespace(camtoworlds=POSES, points=np.zeros((0, 3)))
NERFSTUDIO = SimpleNamespace(camera_to_worlds=torch.tensor(POSES @ np.diag([1, -1, -1, 1]))[:, :3])
INRIA = [SimpleNamespace(world_view_transform=torch.tensor(p).inverse().float().T) for p in POSES]


@pytest.mark.parametrize(
    ("cameras", "chosen"),
    [
        pytest.param(INRIA, np.s_[:], id="inria"),
        pytest.param(PARSER, np.s_[:], id="gsplat parser"),
        pytest.param(SimpleNamespace(parser=PARSER, indices=TRAIN), TRAIN, id="gsplat dataset"),
        pytest.param(NERFSTUDIO, np.s_[:], id="nerfstudio cameras"),
        pytest.param(SimpleNamespace(cameras=NERFSTUDIO), np.s_[:], id="nerfstudio dataset"),
    ],
)
def test_camera_objects(cameras, chosen):
    np.testing.assert_allclose(poses_of(cameras), POSES[chosen], atol=1e-3)
    assert np.array_equal(AltitudeBalancedSampler(cameras).regimes.labels, CAMERAS.labels[chosen])


def test_the_points_of_a_gsplat_parser_are_used():
    points = np.random.default_rng(0).uniform([-400, -400, 0], [400, 400, 5], (5000, 3))
    parser = SimpleNamespace(camtoworlds=POSES, points=points)
    assert "viewing distance" in AltitudeBalancedSampler(parser).regimes.reason


def test_unknown_objects_are_refused():
    with pytest.raises(ValueError, match="poses must be numbers"):
        poses_of([object(), object()])
