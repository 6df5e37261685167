"""What a round leaves in `.grad`."""

import gc
import weakref

import pytest
import torch

from gradsurgery import LossRule, ReconciledOptimizer, available_rules, make_rule, reconcile
from tests.core.helpers import (
    RECONCILED,
    A,
    B,
    assign,
    needs_torch,
    pull,
    reconciled,
    wrapped,
    zeros,
)

every_rule = pytest.mark.parametrize("rule", available_rules())
LOOKING = [name for name in available_rules() if not isinstance(make_rule(name), LossRule)]


def test_names_and_items_are_yielded():
    x = zeros(2)
    optimizer = wrapped(x)
    for items, expected in [
        ({"a": 5, "b": 6}, [("a", 5), ("b", 6)]),
        (["x", "y"], [(0, "x"), (1, "y")]),
    ]:
        seen = []
        for pair in optimizer.grouped(items):
            assert x.grad is None
            seen.append(pair)
            x.sum().backward()
        assert seen == expected


def test_a_turn_is_whatever_it_leaves(device):
    x = zeros(2, device=device)
    for name, _ in wrapped(x).grouped(range(2)):
        if name == 0:
            for _ in range(4):
                (x * A.to(device)).sum().backward()
            x.grad.div_(4)
        else:
            x.grad = B.to(device, copy=True)
    assert x.grad.tolist() == RECONCILED


@every_rule
@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.usefixtures("kernels")
def test_the_wrapper_equals_reconcile(rule, count, device):
    shapes, generator = [(9, 3), (9,), (9, 15, 3), (4, 4), ()], torch.Generator().manual_seed(0)
    groups = [[torch.randn(shape, generator=generator) for shape in shapes] for _ in range(count)]
    for gradient in groups[0][:3]:
        gradient[:4] = 0
    groups = [[gradient.to(device) for gradient in group] for group in groups]
    for scope in make_rule(rule).scopes:
        parameters = [zeros(*shape, device=device) for shape in shapes]
        assign(wrapped(*parameters, rule=rule, scope=scope), parameters, groups)
        found = [parameter.grad for parameter in parameters]
        torch.testing.assert_close(found, reconciled(groups, rule, scope))
        if device.type != "cpu" and "seed" not in make_rule(rule).options:
            on_host = [[gradient.cpu() for gradient in group] for group in groups]
            torch.testing.assert_close(found, reconciled(on_host, rule, scope), check_device=False)


@pytest.mark.parametrize(
    ("rule", "expected"), [("symmetric", [10.5, 21.5]), ("mean", [10, 20.5]), ("sum", [10, 21])]
)
def test_gradient_from_outside_is_added_as_it_is(rule, expected):
    x = zeros(2)
    (10 * x[0]).backward()
    pull(wrapped(x, rule=rule), x, [A, B])
    (20 * x[1]).backward()
    assert x.grad.tolist() == expected


@pytest.mark.parametrize("rule", LOOKING)
def test_a_head_keeps_its_gradient_and_an_unused_parameter_none(rule):
    x, head, unused = zeros(2), zeros(2), zeros(2)
    optimizer = wrapped(x, head, unused, rule=rule, scope="global")
    optimizer.backward([1 + x @ A + 100 * head.sum(), 1 + x @ B])
    assert head.grad.tolist() == [100, 100]
    assert unused.grad is None
    torch.testing.assert_close(x.grad, reconciled([A, B], rule, "global"))


def test_a_parameter_that_some_groups_miss_counts_as_zero_for_them():
    x, y = zeros(2), zeros(2)
    groups = [[A, B], [B, None], [A + B, -A]]
    assign(wrapped(x, y, rule="mgda"), [x, y], groups)
    flat = torch.stack([torch.cat([a, A * 0 if b is None else b]) for a, b in groups])
    torch.testing.assert_close(torch.cat([x.grad, y.grad]), reconcile(flat, "mgda"))


def test_one_graph_is_alive_at_a_time_and_backward_frees_the_shared_one():
    x = zeros(2)
    optimizer, shared = wrapped(x), x.exp()
    optimizer.backward({"a": shared @ A, "b": shared @ B}, retain_graph=True)
    optimizer.backward(torch.stack([shared @ A, shared @ B]))
    assert x.grad.tolist() == [1, 3]
    with pytest.raises(RuntimeError, match="second time"):
        shared.sum().backward()


@pytest.mark.parametrize("rule", ["symmetric", "mean"])
@pytest.mark.parametrize("how", ["break", "raise", "return"])
def test_leaving_early_reconciles_what_was_collected(rule, how):
    x = zeros(2)
    optimizer = wrapped(x, rule=rule)

    def loop():
        for _, gradient in optimizer.grouped([A, B, None, A]):
            if gradient is None:
                if how == "raise":
                    raise KeyError
                if how == "return":
                    return
                break
            (x @ gradient).backward()

    if how == "raise":
        with pytest.raises(KeyError):
            loop()
    else:
        loop()
    torch.testing.assert_close(x.grad, reconcile([A, B], rule))
    optimizer.step()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda optimizer: optimizer.step(),
        lambda optimizer: optimizer.optimizers.step(),
        lambda optimizer: optimizer.zero_grad(),
        lambda optimizer: optimizer.optimizers.zero_grad(set_to_none=True),
        lambda optimizer: list(optimizer.grouped([1])),
        lambda optimizer: setattr(optimizer, "rule", "sum"),
    ],
)
def test_calls_inside_the_loop_are_refused_and_lose_nothing(misuse):
    x = zeros(2)
    optimizer = wrapped(x)
    for _, gradient in optimizer.grouped([A, B]):
        (x @ gradient).backward()
        with pytest.raises(RuntimeError, match="inside the loop"):
            misuse(optimizer)
    assert (x.tolist(), x.grad.tolist()) == ([0, 0], RECONCILED)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda optimizer, x: optimizer.grouped({}), ValueError, "at least one group"),
        (lambda optimizer, x: optimizer.backward([]), ValueError, "at least one group"),
        (lambda optimizer, x: optimizer.grouped(2), TypeError, "mapping or sequence"),
        (lambda optimizer, x: optimizer.backward(x.sum()), TypeError, "mapping or sequence"),
        (lambda optimizer, x: list(optimizer.grouped([1, 2])), RuntimeError, "round was empty"),
        (lambda optimizer, x: list(optimizer.grouped(range(300))), ValueError, "at most 256"),
        (
            lambda optimizer, x: optimizer.backward({"a": 0.0, "b": A.sum()}),
            ValueError,
            "has no graph",
        ),
        (lambda optimizer, x: optimizer.backward([x.sum(), x]), ValueError, "scalar"),
        (lambda optimizer, x: optimizer.backward([x.sum(), None]), TypeError, "tensor"),
        (lambda optimizer, x: optimizer.record_loss(1.0), RuntimeError, "inside the loop"),
        (lambda optimizer, x: setattr(optimizer, "rule", "nope"), ValueError, "Unknown rule"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, message):
    x = zeros(2)
    x.grad, optimizer = torch.ones(2), wrapped(x)
    with pytest.raises(error, match=message):
        call(optimizer, x)
    pull(optimizer, x, [A, B])
    assert x.grad.tolist() == [1.5, 2.5]


def test_bad_construction_is_named():
    inner = torch.optim.SGD([zeros(2)], lr=1)
    for arguments, error, message in [
        ({"optimizer": [zeros(2)]}, TypeError, "torch optimizer"),
        ({"optimizer": {}}, ValueError, "at least one"),
        ({"optimizer": [inner, inner]}, ValueError, "twice"),
        ({"optimizer": {"means": inner}, "exclude": "pose"}, ValueError, "'pose'.*'means'"),
        ({"optimizer": inner, "exclude": [zeros(3)]}, ValueError, "in no optimizer"),
        ({"optimizer": inner, "distributed": True}, ValueError, "sharded"),
    ]:
        with pytest.raises(error, match=message):
            ReconciledOptimizer(**arguments)


def test_a_refused_round_keeps_its_groups():
    x = zeros(2)
    optimizer = wrapped(x, rule="gradnorm", alpha=1)
    with pytest.raises(ValueError, match="record_loss"):
        pull(optimizer, x, [A, B])
    with pytest.raises(RuntimeError, match="kept apart"):
        optimizer.step()
    optimizer.rule = "symmetric"
    pull(optimizer, x, [A * 0])
    assert x.grad.tolist() == RECONCILED


def test_a_refusal_after_a_break_is_raised_by_the_next_call():
    x = zeros(2)
    optimizer = wrapped(x, rule="weighted", weights={"other": 1})
    for _ in optimizer.grouped({"a": 1, "b": 2}):
        x.sum().backward()
        break
    with pytest.raises(ValueError, match="No weight"):
        optimizer.step()


@pytest.mark.parametrize("in_place", [False, True])
def test_changing_parameters_inside_the_loop_is_refused(in_place):
    x = zeros(2)
    optimizer = wrapped(x)

    def loop():
        for name, _ in optimizer.grouped(range(2)):
            if name and in_place:
                x.data = torch.zeros(500)
            elif name:
                optimizer.param_groups[0]["params"][0] = zeros(3)
            optimizer.param_groups[0]["params"][0].sum().backward()

    with pytest.raises(RuntimeError, match="changed in the middle"):
        loop()


def test_deferred_groups_are_reconciled_once_by_name():
    x = zeros(2)
    optimizer = wrapped(x)
    pull(optimizer, x, {"a": A + B, "b": B}, defer=True)
    with pytest.raises(RuntimeError, match=r"\['a', 'b'\].*defer"):
        optimizer.step()
    optimizer.backward({"b": x @ A}, defer=True)
    pull(optimizer, x, {"b": -A, "a": -B})
    assert x.grad.tolist() == RECONCILED

    pull(optimizer, x, {"a": 9 * B}, defer=True)
    optimizer.zero_grad()
    pull(optimizer, x, {"a": A, "b": B})
    assert x.grad.tolist() == RECONCILED


@pytest.mark.parametrize("rule", ["mgda", "mean"])
@pytest.mark.parametrize("by", ["key", "group", "tensor"])
def test_excluded_parameters_are_summed_even_once_replaced(rule, by):
    x, pose = zeros(2), zeros(2)
    inner = {
        "x": torch.optim.SGD([x], lr=1),
        "camera": torch.optim.SGD([{"params": [pose], "name": "pose"}], lr=1),
    }
    optimizer = ReconciledOptimizer(
        inner, rule, exclude={"key": "camera", "group": ["pose"], "tensor": [pose]}[by]
    )
    pose = inner["camera"].param_groups[0]["params"][0] = zeros(2)
    assign(optimizer, [x, pose], [[A, 50 * B], [B, A]])
    assert pose.grad.tolist() == [-49, 50]
    torch.testing.assert_close(x.grad, reconcile([A, B], rule))


@needs_torch("2.5")
@pytest.mark.parametrize("rule", ["sum", "mean"])
def test_linear_rules_keep_one_total_however_many_groups(rule):
    x, seen = zeros(100), []
    for _ in wrapped(x, rule=rule).grouped(range(300)):
        assert sum(reference() is not None for reference in seen) <= 1
        (x * 2).sum().backward()
        seen.append(weakref.ref(x.grad))
    assert x.grad is seen[0]()


@needs_torch("2.5")
@pytest.mark.parametrize("rule", ["symmetric", "gradvac", "sum"])
def test_nothing_of_a_round_outlives_it(rule):
    x, seen = zeros(100), []
    optimizer = wrapped(x, rule=rule)
    gc.disable()
    try:
        for sign, _ in optimizer.grouped({1: None, -2: None}, diagnose=True):
            (x * sign).sum().backward()
            seen.append(weakref.ref(x.grad))
        assert x.grad is seen[0]()
        optimizer.zero_grad()
        seen.append(weakref.ref(x))
        x = optimizer.param_groups[0]["params"][0] = zeros(5)
        assert [reference() for reference in seen] == [None] * 3
    finally:
        gc.enable()
