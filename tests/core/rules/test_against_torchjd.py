"""Agreement with TorchJD on inputs of unit scale, where its epsilons do no harm."""

import pytest
import torch

from gradsurgery import make_rule, reconcile
from gradsurgery.testing import sample_gradients

aggregation = pytest.importorskip("torchjd.aggregation")
pytestmark = pytest.mark.filterwarnings("ignore")


def peer(name, count):
    from tests.benchmarks.peers import torchjd_aggregator

    exact = {
        "upgrad": lambda: aggregation.UPGrad(projector=exact_projector()),
        "dualproj": lambda: aggregation.DualProj(projector=exact_projector()),
    }
    if name in exact:
        return exact[name]()
    return torchjd_aggregator(name, count, dtype=torch.float64)


def exact_projector():
    from torchjd.linalg import QuadprogProjector

    return QuadprogProjector(reg_eps=1e-14)


# The looser tolerances are those of TorchJD's iterative solvers.
TOLERANCES = {
    **dict.fromkeys(["sum", "mean", "weighted", "trimmed_mean", "upgrad", "dualproj"], 1e-10),
    **dict.fromkeys(["config", "imtl_g", "aligned_mtl"], 1e-10),
    "fairgrad": 1e-5,
    "cagrad": 1e-3,
}


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("name", TOLERANCES)
def test_deterministic_rules(name, count):
    for seed in range(2):
        gradients = sample_gradients(count, count + 3, 2.0, seed)
        expected = peer(name, count)(gradients)
        assert (reconcile(gradients, name) - expected).norm() <= TOLERANCES[name] * expected.norm()


@pytest.mark.parametrize("count", [2, 3, 10])
def test_mgda_is_equal_for_two_groups_and_never_longer(count):
    """TorchJD's Frank-Wolfe iteration is exact for two groups only."""
    for seed in range(5):
        gradients = sample_gradients(count, count + 3, 2.0, seed)
        ours, theirs = reconcile(gradients, "mgda"), peer("mgda", count)(gradients)
        assert ours.norm() <= theirs.norm() * (1 + 1e-12)
        assert count > 2 or (ours - theirs).norm() <= 1e-10 * theirs.norm()


@pytest.mark.parametrize("count", [2, 3, 5])
def test_nash_mtl_once_torchjd_has_converged(count):
    gradients, theirs = sample_gradients(count, count + 3, 2.0), peer("nash_mtl", count)
    for _ in range(10):  # It warm-starts each call from the last.
        expected = theirs(gradients)
    assert (reconcile(gradients, "nash_mtl") - expected).norm() <= 1e-2 * expected.norm()


@pytest.mark.parametrize("name", ["pcgrad", "gradvac"])
def test_ordered_rules_for_two_groups_over_many_rounds(name):
    ours, theirs = make_rule(name), peer(name, 2)
    for seed in range(30):
        gradients = sample_gradients(2, 3, 2.0, seed)
        torch.testing.assert_close(reconcile(gradients, ours), theirs(gradients), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["random", "graddrop", "pcgrad", "gradvac"])
def test_random_rules_in_distribution(name):
    gradients = torch.tensor([[1.0, 0.1, 0.2], [-0.8, 0.7, 0.1], [-0.4, -0.9, 0.3]]).double()
    torch.manual_seed(0)
    theirs = torch.stack([peer(name, 3)(gradients) for _ in range(500)])
    ours = torch.stack([reconcile(gradients, name, seed=seed) for seed in range(500)])
    assert theirs.std(0).max() > 1e-3
    assert ((ours.mean(0) - theirs.mean(0)).abs() <= 0.3 * theirs.std(0) + 1e-6).all()
    torch.testing.assert_close(ours.std(0), theirs.std(0), rtol=0.4, atol=1e-6)
