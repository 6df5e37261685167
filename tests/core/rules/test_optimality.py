"""Certificates of optimality, checked on the vectors themselves with an independent solver."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls

from gradsurgery import reconcile
from gradsurgery.rules._solvers import active_set
from gradsurgery.testing import sample_gradients
from tests.core.rules import naive

TOLERANCE = 1e-9
norm = np.linalg.norm


@st.composite
def problems(draw):
    count = draw(st.sampled_from([2, 3, 5, 10, 24, 64]))
    rank, spread = draw(st.integers(1, count)), draw(st.sampled_from([1.0, 30.0, 1e3]))
    gradients = sample_gradients(count, rank, spread, draw(st.integers(0, 10_000)))
    if draw(st.booleans()):  # A common part, so that zero is seldom in the hull.
        gradients += 0.3 * gradients[0] / gradients[0].norm() * gradients.norm(dim=1, keepdim=True)
    if draw(st.booleans()):
        gradients[-1] = gradients[0]
    return gradients


@pytest.fixture(params=["block pivots", "descent"], scope="module", autouse=True)
def solver(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "descent":
            patch.setattr(active_set, "_BLOCK_PIVOTS", 0)
        yield


def distance_to_cone(generators, vector):
    return nnls(naive.unit(generators).T, vector, maxiter=10_000)[1]


@given(problems())
def test_mgda_is_the_shortest_vector_in_the_hull(gradients):
    g, d = gradients.numpy(), reconcile(gradients, "mgda").numpy()
    shortest = norm(g, axis=1).min()
    assert ((g @ d - d @ d) / norm(g, axis=1)).min() >= -TOLERANCE * shortest
    lifted = np.c_[g, np.full(len(g), shortest)]
    assert distance_to_cone(lifted, np.r_[d, shortest]) <= TOLERANCE * shortest


@given(problems(), st.sampled_from([0.1, 0.5, 0.9, 2.0]))
def test_cagrad_is_best_for_the_worst_off_group(gradients, c):
    g, d = gradients.numpy(), reconcile(gradients, "cagrad", c=c).numpy()
    step, radius, size = d - g.mean(0), c * norm(g.mean(0)), norm(g, axis=1).max()
    assert norm(step) <= radius + TOLERANCE * size
    gains = g @ d
    worst_off = g[gains - gains.min() <= TOLERANCE * size * norm(g, axis=1)]
    if norm(step) < radius - TOLERANCE * size:
        # Inside the ball, only a hull that holds zero rules out anything better.
        lifted = np.c_[naive.unit(worst_off), np.ones(len(worst_off))]
        assert distance_to_cone(lifted, np.eye(lifted.shape[1])[-1]) <= TOLERANCE
    else:
        assert distance_to_cone(worst_off, step) <= TOLERANCE * size


@given(problems())
def test_dualproj_is_the_projection_of_the_mean(gradients):
    g, d = gradients.numpy(), reconcile(gradients, "dualproj").numpy()
    size = norm(g, axis=1).mean()
    assert (naive.unit(g) @ d).min() >= -TOLERANCE * size
    assert distance_to_cone(g, d - g.mean(0)) <= TOLERANCE * size
    assert abs(d @ (d - g.mean(0))) <= TOLERANCE * size**2


@given(problems())
def test_upgrad_is_the_mean_of_the_projections(gradients):
    g, d = gradients.numpy(), reconcile(gradients, "upgrad").numpy()
    size = norm(g, axis=1).mean()
    assert (naive.unit(g) @ d).min() >= -TOLERANCE * size
    assert norm(d - naive.DETERMINISTIC["upgrad"](g)) <= TOLERANCE * size


@given(problems(), st.sampled_from([0.5, 1.0, 2.0, 10.0]))
def test_fairgrad_solves_its_equation(gradients, alpha):
    g, d = gradients.numpy(), reconcile(gradients, "fairgrad", alpha=alpha).numpy()
    lifted = np.c_[naive.unit(g), np.ones(len(g))]
    if distance_to_cone(lifted, np.eye(lifted.shape[1])[-1]) < 1e-9:
        assert not d.any()
    else:
        terms = (g @ d)[:, None] ** -alpha * g
        assert norm(terms.sum(0) - d) <= 1e-6 * norm(terms, axis=1).sum()
