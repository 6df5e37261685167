"""One suite for every registered rule: a new rule is tested by being registered."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsurgery import GramRule, available_rules, make_rule
from gradsurgery.rules import RandomRule
from gradsurgery.testing import check_on, check_rule, sample_gradients
from tests.core.helpers import reconciled
from tests.core.rules import naive

every_rule = pytest.mark.parametrize("name", available_rules())
seeds = st.integers(0, 10_000)


@st.composite
def gradients(draw):
    count = draw(st.integers(2, 7))
    rank, spread = draw(st.integers(1, count)), draw(st.sampled_from([1.0, 10.0, 1e4]))
    return sample_gradients(count, rank, spread, draw(seeds))


@every_rule
@given(gradients())
def test_keeps_the_contract_and_its_promises(name, gradients):
    check_on(make_rule(name), gradients)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("symmetric", {"eps": 1e-8}),
        ("cagrad", {"c": 0}),
        ("cagrad", {"c": 0.99, "rescale": "1+c"}),
        ("cagrad", {"c": 10}),
        ("gradnorm", {"alpha": 1.5}),
        ("fairgrad", {"alpha": 0.5}),
        ("fairgrad", {"alpha": 10}),
        ("fairgrad", {"times_k": True, "max_norm": 1}),
        ("nash_mtl", {"max_norm": 1}),
        ("aligned_mtl", {"times_k": True}),
        ("pcgrad", {"shuffle": False}),
        ("stch", {"window": 2, "warmup": 1}),
        ("famo", {"min_losses": dict.fromkeys(range(7), -2)}),
        ("graddrop", {"leak": 0.3}),
        ("upgrad", {"preference": dict(enumerate(range(1, 8)))}),
        ("config", {"preference": dict(enumerate(range(1, 8)))}),
    ],
    ids=str,
)
def test_variants_keep_the_contract(name, options):
    check_rule(name, **options)


@pytest.mark.parametrize(
    "name", [n for n in available_rules() if not isinstance(make_rule(n), RandomRule)]
)
@settings(max_examples=12)
@given(count=st.integers(2, 5), seed=seeds)
def test_agrees_with_the_papers_formula(name, count, seed):
    gradients = sample_gradients(count, count + 2, 4.0, seed)
    expected = naive.DETERMINISTIC[name](gradients.numpy())
    error = np.linalg.norm(reconciled(gradients, name, "global").numpy() - expected)
    # Two of the references are iterative, and no better than this.
    tolerance = {"cagrad": 1e-5, "fairgrad": 1e-7, "nash_mtl": 1e-7}.get(name, 1e-11)
    assert error <= tolerance * np.linalg.norm(expected)


@every_rule
@pytest.mark.parametrize("count", [2, 3, 5])
def test_declares_its_output_scale(name, count):
    scale, gradient = make_rule(name).output_scale, torch.tensor([0.3, -1.7, 0.9]).double()
    result = reconciled(gradient.expand(count, -1), name)
    found = [
        kind
        for kind, factor in (("sum", count), ("mean", 1))
        if torch.allclose(result, factor * gradient)
    ]
    halves = name == "uncertainty" and count == 2  # Its K / 2 is then the mean's one.
    assert found == (["mean"] if halves else [] if scale == "own" else [scale])


@every_rule
def test_is_documented(name):
    rule = make_rule(name)
    assert rule.formula
    assert all(f"{option}:" in rule.__doc__ for option in rule.options)


@pytest.mark.parametrize("normalize", ["l2", "loss", "loss+"])
@pytest.mark.parametrize("count", [2, 4])
def test_normalised_mgda_keeps_the_contract_where_its_weights_are_unique(normalize, count):
    check_on(make_rule("mgda", normalize=normalize), sample_gradients(count, count, 100))


def test_a_false_promise_is_caught():
    class WithEpsilon(GramRule):
        def weigh(self, gram, groups):
            return 1 - gram.clamp(max=0).sum(1) / (gram.diagonal(0, 1, 2) + 1e-8)

    class Conflicting(GramRule):
        promises = ("non_conflicting",)

        def weigh(self, gram, groups):
            return torch.ones(gram.shape[:2])

    with pytest.raises(AssertionError, match="does not scale"):
        check_rule(WithEpsilon())
    with pytest.raises(AssertionError, match="conflicts with a group"):
        check_rule(Conflicting())
