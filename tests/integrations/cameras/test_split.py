import subprocess
import sys

import numpy as np
import pytest
import torch

from gradsurgery_integrations.cameras import METHODS, split_cameras
from gradsurgery_integrations.cameras.geometry.clustering import kmeans
from gradsurgery_integrations.cameras.regimes import bimodality
from tests.integrations.cameras import captures
from tests.integrations.cameras.layouts import generate

TRUTH, POSES, DEPTHS = generate(captures.streets_under_a_survey, seed=0)
LINE = [[x, 0, 0] for x in range(4)]


def test_median_is_the_papers_split():
    positions = np.repeat(np.random.default_rng(0).normal(size=(15, 3)), 3, axis=0)
    radii = np.linalg.norm(positions - positions.mean(axis=0), axis=1)
    assert np.array_equal(split_cameras(positions, "median").labels, radii > np.median(radii))


def test_median_splits_cameras_that_all_tie():
    square = [[1, 1, 0], [1, -1, 0], [-1, 1, 0], [-1, -1, 0]]
    assert np.bincount(split_cameras(square, "median").labels).tolist() == [2, 2]


@pytest.mark.parametrize("method", ["altitude", "depth", "kmeans", "gmm"])
def test_methods_find_plain_regimes(method):
    assert np.mean(split_cameras(POSES, method, depths=DEPTHS).labels == TRUTH) > 0.98
    if method != "depth":
        assert np.array_equal(split_cameras(POSES, method).labels, TRUTH)


@pytest.mark.parametrize("method", METHODS[1:])
def test_methods_make_as_many_groups_as_asked(method):
    _, poses, depths = generate(captures.three_heights, seed=0)
    assert split_cameras(poses, method, depths=depths, groups=3).names == ("near", "mid", "far")


def test_kmeans_reaches_the_least_squares_optimum():
    values = np.sort(np.random.default_rng(0).lognormal(size=25))

    def cost(parts):
        return sum(part.var() * len(part) for part in parts)

    ranks = kmeans(values, 3)
    best = min(cost(np.split(values, [i, j])) for j in range(2, 25) for i in range(1, j))
    assert cost([values[ranks == i] for i in range(3)]) == pytest.approx(best)


def test_gmm_allows_for_unequal_spreads():
    rng = np.random.default_rng(0)
    depths = np.exp(np.concatenate([rng.normal(0, 0.03, 200), rng.uniform(0.3, 3, 200)]))
    labels = split_cameras(rng.normal(size=(400, 3)), "gmm", depths=depths).labels
    assert np.array_equal(labels, np.arange(400) >= 200)


def test_bimodality_has_its_textbook_values():
    assert bimodality(np.linspace(0, 1, 10_001)) == pytest.approx(5 / 9, abs=1e-3)
    assert bimodality(np.array([0.0] * 9 + [1.0])) == pytest.approx(1)
    assert bimodality(np.full(5, 0.1)) == 0


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        list,
        lambda p: p[:, :3],
        lambda p: torch.tensor(p, requires_grad=True).float(),
        lambda p: list(torch.tensor(p)),
    ],
)
def test_any_container_of_poses(convert):
    assert np.array_equal(split_cameras(convert(POSES)).labels, TRUTH)


def test_tensors_on_any_device(device):
    poses, depths = (torch.tensor(values, device=device) for values in (POSES, DEPTHS))
    assert np.array_equal(split_cameras(poses, depths=depths).labels, TRUTH)
    assert np.array_equal(split_cameras(labels=torch.tensor(TRUTH, device=device)).labels, TRUTH)


@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        ([7, 2, 7], ("near", "far"), [1, 0, 1]),
        ([True, False, True], ("near", "far"), [1, 0, 1]),
        (["aerial", "street", "aerial"], ("street", "aerial"), [1, 0, 1]),
        (np.array(["far", "near", "mid"], object), ("near", "mid", "far"), [2, 0, 1]),
        ([3, 3], ("all",), [0, 0]),
    ],
)
def test_labels(labels, names, expected):
    regimes = split_cameras(labels=labels)
    assert (regimes.names, regimes.labels.tolist()) == (names, expected)


def test_unfamiliar_names_are_ordered_by_the_geometry():
    regimes = split_cameras(POSES, labels=np.where(TRUTH, "balloon", "van"))
    assert regimes.names == ("van", "balloon")


def test_patterns():
    names = ["Aerial\\1.png", "street/1.png", "DJI_7.JPG", "x.png"]
    regimes = split_cameras(names=names, patterns={"far": ["aerial/", "dji_*"], "near": "*"})
    assert regimes.labels.tolist() == [1, 0, 1, 0]


def test_a_subset_keeps_its_names():
    regimes = split_cameras(labels=[0, 1, 2, 2]).subset([3, 1])
    assert (regimes.names, regimes.labels.tolist()) == (("mid", "far"), [1, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "poses, or labels"),
        ({"poses": POSES[:1]}, "two cameras are needed, found 1"),
        ({"poses": []}, "two cameras are needed, found 0"),
        ({"poses": np.eye(4)}, r"found shape \(4, 4\)"),
        ({"poses": np.zeros((5, 3, 3))}, r"found shape \(5, 3, 3\)"),
        ({"poses": [[0, 0, 0], [0, 0]]}, "regular array"),
        ({"poses": [[0, 0, 0], [0, np.nan, 0]]}, "finite.*index 1"),
        ({"poses": LINE, "method": "best"}, "choose from auto, median"),
        ({"poses": LINE, "method": "depth"}, "needs depths"),
        ({"poses": LINE, "method": "labels"}, "needs labels="),
        ({"poses": LINE, "depths": [1, 2]}, "each of 4 cameras"),
        ({"poses": LINE, "depths": [-1] * 4}, "positive"),
        ({"poses": LINE, "points": [[1, 2]]}, r"\(P, 3\)"),
        ({"poses": LINE, "groups": 3}, "not with 'auto'"),
        ({"poses": LINE, "method": "kmeans", "groups": 1}, "from 2 to 64"),
        ({"poses": LINE, "labels": [0, 1]}, "2 labels for 4 cameras"),
        ({"labels": [0, 1], "method": "median"}, "only one of"),
        ({"labels": [0]}, "two cameras"),
        ({"labels": [0.5, 1]}, "whole numbers"),
        ({"labels": ["a", None]}, "none missing"),
        ({"labels": range(100)}, "limit is 64"),
        ({"patterns": {"near": "a"}}, "need the image names"),
        ({"patterns": {"near": "a"}, "names": ["a", "b"]}, "'b' matches no pattern"),
        ({"patterns": {"near": "*", "far": "b"}, "names": ["a", "b"]}, "regime 'far'"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        split_cameras(**arguments)


def test_the_package_needs_no_extra():
    code = (
        "import sys, gradsurgery_integrations.cameras;"
        "print({'scipy', 'matplotlib', 'numba', 'pycolmap', 'PIL', 'tyro'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
