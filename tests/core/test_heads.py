"""A gradient of all zeros does not reach a parameter, and units can be parameter groups."""

import pytest
import torch

from gradsurgery import LossRule, ReconciledOptimizer, available_rules, make_rule, reconcile
from gradsurgery._engine import reconciliation
from gradsurgery.rules import RandomRule
from gradsurgery.testing import sample_gradients
from tests.core.helpers import A, B, assign, reconciled, wrapped, zeros

LOOKING = [name for name in available_rules() if not isinstance(make_rule(name), LossRule)]
pytestmark = pytest.mark.usefixtures("kernels")


def with_heads(count, fill, device="cpu"):
    generator = torch.Generator().manual_seed(count)
    groups = []
    for group in range(count):
        trunk, *heads = torch.randn(1 + count, 6, 3, generator=generator).to(device)
        own = [30 * head if k == group else fill(head) for k, head in enumerate(heads)]
        groups.append([trunk, *own])
    return groups


@pytest.mark.parametrize("rule", LOOKING)
@pytest.mark.parametrize("count", [2, 3])
def test_zeros_are_the_same_as_none(rule, count, device):
    zeroed, absent = with_heads(count, torch.zeros_like, device), with_heads(count, lambda _: None)
    for scope in make_rule(rule).scopes:
        found = reconciled(zeroed, rule, scope)
        assert all(torch.equal(found[1 + k], zeroed[k][1 + k]) for k in range(count))
        if rule != "graddrop":  # Its draws depend on what is packed beside a tensor.
            torch.testing.assert_close(found[0].cpu(), reconciled(absent, rule, scope)[0])


@pytest.mark.parametrize("rule", ["symmetric", "trimmed_mean"])
def test_heads_among_rows_are_found_on_the_device_too(rule, monkeypatch):
    """The way of a GPU, which the host does not look into."""
    expected = reconcile(with_heads(2, lambda _: None), rule, "row")
    monkeypatch.setenv("GRADSURGERY_KERNELS", "torch")
    monkeypatch.setattr(reconciliation, "is_cpu", lambda _: False)
    torch.testing.assert_close(reconcile(with_heads(2, torch.zeros_like), rule, "row"), expected)


@pytest.mark.parametrize("join", [torch.stack, lambda parts: torch.cat([p[None] for p in parts])])
def test_joined_losses_leave_heads_their_own_gradient(join):
    x, first, second = zeros(2), zeros(), zeros()
    optimizer = wrapped(x, first, second, rule="mgda")
    optimizer.backward(join([x @ A + 50 * first, x @ B - 7 * second]), diagnose=True)
    assert (x.grad.tolist(), first.grad, second.grad) == (pytest.approx([0.2, 0.4]), 50, -7)
    assert [key for key in optimizer.diagnostics() if "rate/" in key] == ["conflict_rate/param0"]


@pytest.mark.parametrize("rule", [n for n in LOOKING if not isinstance(make_rule(n), RandomRule)])
def test_each_parameter_group_is_a_unit(rule, device):
    gradients = sample_gradients(3, 6).float().to(device)
    parts = [list(each.split([3, 4, 2, 7])) for each in gradients]
    for group in parts[1:]:
        group[1] = 0 * group[1]
    parameters = [zeros(len(each), device=device) for each in parts[0]]
    inner = [
        torch.optim.SGD([{"params": parameters[:3]}, {"params": [zeros(1)]}], lr=1),
        torch.optim.SGD(parameters[3:], lr=1),
    ]
    assign(ReconciledOptimizer(inner, rule, "param_group"), parameters, parts)
    expected = [
        *reconciled([group[:3] for group in parts], rule, "global"),
        *reconciled([group[3:] for group in parts], rule, "global"),
    ]
    torch.testing.assert_close([each.grad for each in parameters], expected)


@pytest.mark.parametrize("rule", ["symmetric", "confidence_gated", "upgrad"])
def test_many_rows_of_three_groups_get_the_answer_of_each_alone(rule):
    rows = torch.randn(3, 300, 3, generator=torch.manual_seed(0), dtype=torch.float64)
    rows[1, :20], rows[2, 10:40] = -2 * rows[0, :20], 0.1 * rows[0, 10:40]
    rows[2, 40:80] = -rows[0, 40:80] - rows[1, 40:80]
    alone = torch.stack([reconcile(each, rule, "global") for each in rows.unbind(1)])
    torch.testing.assert_close(reconcile(rows, rule, "row"), alone, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("rule", ["symmetric", "confidence_gated"])
def test_small_groups_do_not_turn_a_large_one_round(rule):
    groups = torch.tensor([[1, 0], [-0.01, 0.001], [-0.01, -0.001], [-0.01, 0]]).double()
    assert (groups @ reconcile(groups, rule, "global")).min() >= -1e-12
