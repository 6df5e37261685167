"""The registry, and what each rule's options and state do."""

import copy
import pickle

import numpy as np
import pytest
import torch

from gradsurgery import available_rules, make_rule, reconcile, register_rule
from gradsurgery.rules import registry
from gradsurgery.testing import check_rule, sample_gradients
from tests.core.rules import naive

G = sample_gradients(3, 4, 5.0, seed=2)
PAIR = torch.tensor([[1.0, 0.0], [-1.0, 1.0]]).double()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def test_names_ignore_case_and_dashes():
    assert make_rule("Aligned-MTL").name == "aligned_mtl"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rule": "cagard"}, "Did you mean 'cagrad'.*aligned_mtl.*weighted"),
        ({"rule": "cagrad", "radius": 1}, "'radius'.*Its options: c, rescale"),
        ({"rule": "sum", "eps": 1}, "Its options: none"),
        ({"rule": "cagrad", "c": -1}, "expected c"),
        ({"rule": "cagrad", "c": "big"}, "invalid options"),
        ({"rule": "cagrad", "rescale": 2}, "expected rescale"),
        ({"rule": "symmetric", "eps": float("nan")}, "expected eps"),
        ({"rule": "mgda", "normalize": "l1"}, "expected normalize"),
        ({"rule": "mgda", "normalize": "loss"}, "record_loss"),
        ({"rule": "gradnorm", "alpha": 1}, "record_loss"),
        ({"rule": "gradnorm", "alpha": 1, "losses": [1, -1, 1]}, "not negative"),
        ({"rule": "upgrad", "preference": [1, 0, 1]}, "positive"),
        ({"rule": "upgrad", "preference": [1, 2]}, "one weight for each"),
        ({"rule": "weighted", "weights": {0: 1, 1: 1}}, r"No weight for the groups \[2\]"),
        ({"rule": "weighted", "weights": 3}, "mapping or sequence"),
        ({"rule": "trimmed_mean", "trim": 2}, "below half of the 3 groups"),
        ({"rule": "fairgrad", "max_norm": 0}, "expected max_norm"),
        ({"rule": "stch", "warmup": 5}, "window to be given with warmup"),
        ({"rule": "stch", "window": 0.5}, "window to be a whole number"),
        ({"rule": "stch", "window": 5, "ideal": [0, 0, 0]}, "ideal not to be given with window"),
        ({"rule": "famo", "min_losses": [0, 2, 0], "losses": [1, 1, 1]}, "at least"),
        ({"rule": "uncertainty", "initial": float("nan")}, "expected initial"),
        ({"rule": "gradvac", "scope": "row"}, "'gradvac' has no 'row' scope"),
        ({"scope": "layer"}, "global, param_group, tensor, row"),
        ({"rule": make_rule("cagrad"), "c": 0.1}, "not an instance"),
    ],
    ids=str,
)
def test_bad_options_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        reconcile(G, **arguments)


def test_a_function_becomes_a_rule(monkeypatch):
    monkeypatch.setattr(registry, "_RULES", dict(registry._RULES))

    @register_rule("Unit-Norm")
    def unit_norm(gram):
        assert gram.isfinite().all()
        return gram.diagonal(dim1=-2, dim2=-1).rsqrt()

    assert "unit_norm" in available_rules()
    check_rule("unit_norm")
    assert_close(
        reconcile(G, pickle.loads(pickle.dumps(make_rule("unit_norm")))),
        naive.unit(G.numpy()).sum(0),
    )
    with pytest.raises(ValueError, match="replace=True"):
        register_rule("unit_norm")(unit_norm)
    register_rule("unit_norm", replace=True)(lambda gram: gram)
    with pytest.raises(ValueError, match=r"weights of shape \(1, 3\)"):
        reconcile(G, "unit_norm")


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", ["upgrad", "dualproj", "config", "aligned_mtl", "weighted"])
def test_weights_go_by_name_and_skip_groups_that_sit_out(name, count):
    option, values = "weights" if name == "weighted" else "preference", [1.0, 5.0, 2.0][:count]
    expected = naive.DETERMINISTIC[name](G[:count].numpy(), **{option: values})
    assert_close(reconcile(G[:count], name, **{option: values}), expected)
    groups = {"unseen": G[0] * 0, **dict(zip("abc", G[:count]))}
    by_name = {**dict(zip("abc", values)), "unseen": 9, "absent": 4}
    assert_close(reconcile(groups, name, **{option: by_name}), expected)


def test_variants_of_published_code():
    g, losses = G.numpy(), np.array([0.5, 2.0, 7.0])
    assert_close(reconcile(PAIR, eps=0.3), naive.symmetric_pair(PAIR.numpy(), eps=0.3))
    plain = reconcile(G, "cagrad", c=0.4)
    assert_close(reconcile(G, "cagrad", c=0.4, rescale="1+c"), plain / 1.4)
    assert_close(reconcile(G, "cagrad", c=0.4, rescale="1+c^2"), plain / 1.16)
    lengths = np.linalg.norm(g, axis=1)
    for normalize, divisors in {"l2": lengths, "loss": losses, "loss+": losses * lengths}.items():
        found = reconcile(G, "mgda", normalize=normalize, losses=losses)
        assert_close(found, naive.mgda_weights(g / divisors[:, None]) @ g)
    assert_close(reconcile(G, "nash_mtl").norm(), 3**0.5)
    assert_close(reconcile(G, "nash_mtl", max_norm=1).norm(), 1)
    many = sample_gradients(8, 8)
    assert_close(reconcile(many, "trimmed_mean", trim=3), naive.trimmed_mean(many.numpy(), 3))


@pytest.mark.parametrize("count", [2, 3])
def test_the_factor_k_counts_the_groups_that_take_part_and_clipping_comes_after_it(count):
    gradients = torch.cat([G[:count], G[:1] * 0])
    for name in ("cagrad", "fairgrad", "aligned_mtl"):
        assert_close(reconcile(gradients, name, times_k=True), count * reconcile(G[:count], name))
    whole = reconcile(gradients, "fairgrad", times_k=True)
    for share in (0.6, 2.0):
        found = reconcile(gradients, "fairgrad", times_k=True, max_norm=share * whole.norm().item())
        assert_close(found, min(share, 1) * whole)
    assert not reconcile(torch.tensor([[1.0], [-2.0]]), "fairgrad", max_norm=1).any()


def test_pcgrad_without_shuffling_meets_the_groups_in_their_order():
    gradients = sample_gradients(6, 3)
    projected = gradients.clone()
    for other in gradients:
        projected -= (projected @ other).clamp(max=0)[:, None] * other / other.dot(other)
    assert_close(reconcile(gradients, "pcgrad", shuffle=False), projected.sum(0))


def test_a_huge_outlier_is_trimmed_without_trace():
    assert reconcile(torch.tensor([[1e30], [1.0], [3.0], [-1e30]]), "trimmed_mean").item() == 2


def test_pcgrad_takes_one_of_the_possible_orders_and_varies_it():
    gradients = torch.tensor([[1.0, 0.1, 0.2], [-0.8, 0.7, 0.1], [-0.4, -0.9, 0.3]]).double()
    rule = make_rule("pcgrad")
    outcomes = torch.tensor(np.array(naive.pcgrad_outcomes(gradients.numpy())))
    results = torch.stack([reconcile(gradients, rule) for _ in range(30)])
    distances, nearest = (results[:, None] - outcomes).norm(dim=2).min(1)
    assert distances.max() < 1e-12
    assert len(nearest.unique()) > 1


def test_graddrop_keeps_a_sign_in_proportion_to_its_share():
    gradients = torch.tensor([[2.0], [1.0], [-1.0]]).expand(3, 300_000)
    result = reconcile(gradients, "graddrop")
    assert result.unique().tolist() == [-1, 3]
    assert (result == 3).double().mean() == pytest.approx(0.75, abs=0.005)
    assert reconcile(gradients, "graddrop", leak=0.5).unique().tolist() == [0.5, 2.5]


def test_gradnorm_favours_the_slower_group_by_name():
    rule, groups = make_rule("gradnorm", alpha=1.5), dict(zip("abc", G))
    assert_close(
        reconcile(groups, rule, losses={"a": 4, "b": 2, "c": 8}), naive.gradnorm(G.numpy())
    )
    later = {"c": G[2], "new": G[1], "a": G[0]}
    expected = naive.gradnorm(G.numpy(), np.array([0.5, 1, 0.25]) ** 1.5)
    assert_close(reconcile(later, rule, losses={"a": 2, "new": 3, "c": 2}), expected)


def test_gradvac_follows_its_paper_while_other_groups_come_and_go():
    rounds = [sample_gradients(2, 3, 2.0, seed) + 0.4 for seed in range(12)]
    rule, expected = (
        make_rule("gradvac", beta=0.5),
        naive.gradvac_pair([g.numpy() for g in rounds], 0.5),
    )
    for step, (a, b) in enumerate(rounds):
        groups = [{"a": a, "b": b}, {"b": b, "a": a}, {"a": a, "unseen": 0 * a, "b": b}][step % 3]
        assert_close(reconcile(groups, rule), next(expected))
        reconcile({"a": a, "other": -b}, rule)
        reconcile({"a": a, "b": 0 * b}, rule)


@pytest.mark.parametrize("name", ["random", "graddrop", "pcgrad", "gradvac"])
def test_draws_follow_the_seed_and_the_round(name):
    gradients, rule = sample_gradients(6, 3), make_rule(name, seed=5)
    first = reconcile(gradients, rule)
    assert torch.equal(first, reconcile(gradients, name, seed=5))
    assert not torch.equal(first, reconcile(gradients, name, seed=6))
    twin = copy.deepcopy(rule)
    second = reconcile(gradients, rule)
    assert not torch.equal(first, second)
    assert torch.equal(second, reconcile(gradients, twin))
