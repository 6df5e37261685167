"""The three ways to one backward pass, each against a slow reference."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradsurgery import LossRule, ReconciledOptimizer, available_rules, make_rule, reconcile
from tests.core.helpers import (
    A,
    B,
    ThreeTasks,
    batch,
    needs_torch,
    separate_gradients,
    wrapped,
    zeros,
)

LOSS_RULES = [name for name in available_rules() if isinstance(make_rule(name), LossRule)]
LOOKING = sorted(set(available_rules()) - set(LOSS_RULES))
WEIGHTS = {"rule": "weighted", "weights": {"a": 2, "b": 0.5, "c": 0}}


def grads(model):
    return [each.grad for each in model.parameters()]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)


def by_turns(optimizer, losses, **options):
    for _, loss in optimizer.grouped(losses, **options):
        optimizer.record_loss(loss)
        loss.backward(retain_graph=True)


def train(round_, steps=4, **options):
    """`round_(optimizer, model, inputs)` fills `.grad`."""
    model = ThreeTasks()
    optimizer = ReconciledOptimizer(torch.optim.SGD(model.parameters(), lr=0.02), **options)
    for step in range(steps):
        round_(optimizer, model, batch(step, 12).double())
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    return model


def whole(optimizer, model, inputs):
    optimizer.backward(model(inputs)[0])


def at_features(optimizer, model, inputs):
    losses, features = model(inputs)
    optimizer.backward(losses, features=features)


# Rules that do not look at gradients


@pytest.mark.parametrize("options", [*({"rule": name} for name in LOSS_RULES), WEIGHTS], ids=str)
def test_a_loss_rule_takes_one_pass_and_agrees_with_every_other_way(options):
    model = train(whole, **options)
    assert model.passes == 4
    for other in (
        lambda optimizer, model, inputs: by_turns(optimizer, model(inputs)[0]),
        lambda optimizer, model, inputs: optimizer.backward(model(inputs)[0], diagnose=True),
        at_features,
    ):
        assert_close(train(other, **options).state_dict(), model.state_dict())


@pytest.mark.parametrize("checkpointed", [False, True])
def test_weights_apply_to_heads_but_not_to_excluded_parameters(checkpointed):
    model, theirs, inputs = ThreeTasks(), ThreeTasks(), batch(0).double().requires_grad_()
    model.checkpointed = checkpointed
    excluded = model.trunk[0].bias
    excluded.grad = torch.ones_like(excluded)
    wrapped(*model.parameters(), exclude=[excluded], **WEIGHTS).backward(model(inputs)[0])
    losses = theirs(inputs)[0]
    (2 * losses["a"] + 0.5 * losses["b"] + 0 * losses["c"]).backward(retain_graph=True)
    (plain,) = torch.autograd.grad(sum(losses.values()), theirs.trunk[0].bias)
    theirs.trunk[0].bias.grad = 1 + plain
    assert_close(grads(model), grads(theirs))


@pytest.mark.parametrize("rule", available_rules())
@pytest.mark.parametrize("constant", [0, torch.tensor(float("nan"))])
def test_a_constant_loss_sits_the_round_out(rule, constant):
    def with_constant(optimizer, model, inputs):
        optimizer.backward({**model(inputs)[0], "unlabelled": constant})

    assert_close(train(with_constant, rule=rule).state_dict(), train(whole, rule=rule).state_dict())


@pytest.mark.parametrize(("rule", "option"), [("weighted", "weights"), ("upgrad", "preference")])
def test_weights_in_order_count_the_constant_losses(rule, option):
    x = zeros(2)
    wrapped(x, rule=rule, **{option: [9, 2, 1]}).backward([0.0, x @ A, x @ B])
    torch.testing.assert_close(x.grad, reconcile([A, B], rule, **{option: [2, 1]}))


# Accumulation


def in_micro_batches(with_features, last=None):
    """Task "c" has labels in the second micro-batch alone."""

    def round_(optimizer, model, inputs):
        for number, part in enumerate(inputs.chunk(3)):
            losses, features = model(part)
            losses = {name: loss / 3 for name, loss in losses.items()}
            losses["c"] = losses["c"] if number == 1 else 0.0
            options = {"features": features} if with_features else {}
            options.update(last if last and number == 2 else {})
            optimizer.backward(losses, defer=number < 2, **options)

    return round_


def all_at_once(with_features):
    def round_(optimizer, model, inputs):
        features = model.trunk(inputs)
        parts = [model.losses(*each) for each in zip(features.chunk(3), inputs.chunk(3))]
        losses = {name: sum(part[name] for part in parts) / 3 for name in "ab"}
        options = {"features": features} if with_features else {}
        optimizer.backward({**losses, "c": parts[1]["c"] / 3}, **options)

    return round_


@pytest.mark.parametrize(
    "options",
    [
        *({"rule": name} for name in LOSS_RULES),
        {"rule": "dwa", "window": 1},
        {"rule": "config", "refresh_every": 3},
        {"rule": "mgda", "refresh_every": 3},
        {"rule": "famo", "refresh_every": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("last", [None, {"diagnose": True}])
def test_micro_batches_give_the_whole_batchs_result(options, last):
    found = train(in_micro_batches(False, last), **options)
    assert_close(found.state_dict(), train(all_at_once(False), **options).state_dict())
    if not last and getattr(make_rule(options["rule"]), "weighs_ahead", False):
        assert found.passes == 4 * 3


@pytest.mark.parametrize(
    "options",
    [
        {"rule": "mgda"},
        {"rule": "nash_mtl"},
        {"rule": "gradnorm", "alpha": 1},
        {"rule": "gradvac"},
        {"scope": "row"},
        {"rule": "trimmed_mean", "scope": "row"},
        {"rule": "config", "refresh_every": 3},
    ],
    ids=str,
)
def test_micro_batches_give_the_whole_batchs_result_at_the_features(options):
    found = train(in_micro_batches(True), **options)
    assert_close(found.state_dict(), train(all_at_once(True), **options).state_dict())


def test_what_cannot_follow_a_deferred_round_is_refused_and_loses_nothing():
    x = zeros(2)
    optimizer = wrapped(x, rule="mean")
    optimizer.backward({"a": x @ A}, defer=True)
    with pytest.raises(RuntimeError, match="between steps"):
        optimizer.rule = "mgda"
    optimizer.backward({"b": x @ B})
    assert x.grad.tolist() == [0, 0.5]

    optimizer.rule = "symmetric"
    for first, second in (({"features": x}, {}), ({}, {"features": x})):
        optimizer.zero_grad()
        optimizer.backward({"a": x @ A}, defer=True, **first)
        with pytest.raises(RuntimeError, match="features="):
            optimizer.backward({"b": x @ B}, **second)
        optimizer.backward({"b": x @ B}, **first)
        # Two micro-batches' features are different samples, and so cannot conflict.
        assert x.grad.tolist() == ([0, 1] if first else [0.5, 1.5])


# Features


@pytest.mark.parametrize("rule", [*LOOKING, "random"])
def test_the_rule_is_applied_at_the_features(rule):
    for scope in set(make_rule(rule).scopes) - ({"global"} if rule == "random" else set()):
        model, theirs, inputs = ThreeTasks(), ThreeTasks(), batch(0).double()
        at_features(wrapped(*model.parameters(), rule=rule, scope=scope), model, inputs)
        assert model.passes == 1

        features = theirs.trunk(inputs)
        cut = features.detach().requires_grad_()
        losses = theirs.losses(cut, inputs)
        pulls = dict(zip(losses, separate_gradients(losses.values(), [cut])))
        sum(losses.values()).backward()
        features.backward(reconcile(pulls, rule, scope, losses=losses))
        assert_close(grads(model), grads(theirs))


@pytest.mark.parametrize("scope", ["global", "tensor"])
@pytest.mark.parametrize("defer", [False, True])
def test_several_features_with_a_bypass_and_one_that_a_single_loss_uses(scope, defer):
    x, y, own = zeros(2), zeros(2), zeros(2)
    features = {"x": 2 * x, "y": 3 * y, "own": 5 * own, "frozen": A}
    losses = [
        features["x"] @ A + features["y"] @ B + features["own"].sum() + 10 * x[0],
        features["x"] @ B + features["y"] @ (B - A),
    ]
    optimizer = wrapped(x, y, own, rule="mgda", scope=scope)
    optimizer.backward(losses, features=features, defer=defer, retain_graph=True, diagnose=True)
    if defer:
        optimizer.backward([0 * losses[0], 0 * losses[1]], features=features, diagnose=True)
    at_x, at_y = reconcile([[A, B], [B, B - A]], "mgda", scope)
    expected = [2 * at_x + 10 * A, 3 * at_y, torch.full((2,), 5.0)]
    torch.testing.assert_close([x.grad, y.grad, own.grad], expected)
    assert optimizer.diagnostics()["conflict_rate/x"] == 1


def test_a_feature_that_another_is_computed_from_counts_once():
    x, between = zeros(2), zeros(2)
    low = 1 * x
    high = low + between
    wrapped(x, between).backward([high @ A, high @ B], features=[low, high])
    assert x.grad.tolist() == between.grad.tolist() == [0.5, 1.5]


def test_an_excluded_parameter_under_the_features_gets_the_sum():
    x, pose = zeros(2), zeros(2)
    features = x + pose
    wrapped(x, pose, exclude=[pose]).backward([features @ A, features @ B], features=features)
    assert (x.grad.tolist(), pose.grad.tolist()) == ([0.5, 1.5], [0, 1])


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (lambda z: z.detach(), ValueError, "no graph"),
        (lambda z: z.view(-1), ValueError, "No loss depends"),
        (lambda z: [z, None], TypeError, "tensors"),
        (lambda z: [], ValueError, "empty"),
    ],
)
def test_features_that_cannot_be_meant_are_refused_before_any_pass(given, error, message):
    x = zeros(2)
    optimizer, features = wrapped(x), x.exp()
    losses = [features @ A, features @ B]
    with pytest.raises(error, match=message):
        optimizer.backward(losses, features=given(features))
    optimizer.backward(losses, features=features)
    assert x.grad.tolist() == [0.5, 1.5]


# Weights that are reused


def refreshed_by_hand(rule, every):
    """Each round keeps the groups apart, and the weights are read back from the trunk's result."""
    memory = {"round": 0, "rule": make_rule(rule)}

    def round_(_, model, inputs):
        losses, parameters = model(inputs)[0], list(model.parameters())
        groups = separate_gradients(losses.values(), parameters)
        results = reconcile([[None] * 4 + group[4:] for group in groups], "sum")
        trunk = torch.stack([torch.cat([each.flatten() for each in group[:4]]) for group in groups])
        if memory["round"] % every == 0:
            result = reconcile(dict(zip(losses, trunk)), memory["rule"], "global", losses=losses)
            memory["weights"] = torch.linalg.solve(trunk @ trunk.T, trunk @ result)
        memory["round"] += 1
        results[:4] = (memory["weights"] @ trunk).split([each.numel() for each in parameters[:4]])
        for parameter, result in zip(parameters, results):
            parameter.grad = result.view_as(parameter)

    return round_


WAYS = {
    "backward": whole,
    "stacked": lambda optimizer, model, inputs: optimizer.backward(
        dict(zip("abc", torch.stack(list(model(inputs)[0].values()))))
    ),
    "grouped": lambda optimizer, model, inputs: by_turns(optimizer, model(inputs)[0]),
    "grouped and stacked": lambda optimizer, model, inputs: by_turns(
        optimizer, dict(zip("abc", torch.stack(list(model(inputs)[0].values()))))
    ),
    "diagnosed": lambda optimizer, model, inputs: optimizer.backward(
        model(inputs)[0], diagnose=True
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rule", ["symmetric", "mgda", "config", "gradvac", "db_mtl"])
def test_weights_are_reused_between_refreshes(rule, way):
    found = train(WAYS[way], steps=7, rule=rule, refresh_every=3)
    expected = train(refreshed_by_hand(rule, 3), steps=7)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-7, atol=1e-9)
    if way in ("backward", "stacked"):
        assert found.passes == 3 * 3 + 4


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_head_whose_weight_is_zero_and_anothers_parameter_keep_their_gradient(reentrant, grouped):
    x, head, foreign = zeros(2), zeros(), nn.Parameter(torch.zeros(()))
    optimizer = wrapped(x, head, rule="mgda", refresh_every=9)
    for _ in range(3):
        optimizer.zero_grad(set_to_none=True)
        foreign.grad = None
        z = checkpoint(torch.clone, x, use_reentrant=True) if reentrant else x
        losses = [z @ A + 3 * foreign, 5 * z @ A + 7 * head + foreign]
        by_turns(optimizer, losses) if grouped else optimizer.backward(losses)
        assert (x.grad.tolist(), head.grad, foreign.grad) == ([1, 0], 7, 4)


def test_a_head_is_whatever_one_group_reaches_in_this_round():
    x, expert = zeros(2), zeros()
    optimizer = wrapped(x, expert, rule="mgda", refresh_every=9)
    for users, expected in [((1, 0), 1), ((0, 1), 1), ((1, 2), 0.6 + 0.8)]:
        optimizer.zero_grad()
        optimizer.backward([x @ g + (n * expert if n else 0) for g, n in zip((A, B), users)])
        assert expert.grad.item() == pytest.approx(expected)


def test_a_new_name_a_group_that_sat_out_an_overflow_and_a_new_rule_force_a_refresh():
    x = zeros(2)
    optimizer = wrapped(x, rule="mgda", refresh_every=99)

    def result(**groups):
        optimizer.zero_grad()
        optimizer.backward({name: x @ gradient for name, gradient in groups.items()})
        return x.grad.tolist()

    assert result(a=A * torch.inf, b=B)[0] == torch.inf
    assert result(a=A, b=0 * B) == [1, 0]
    assert result(a=A, b=B) == pytest.approx([0.2, 0.4])
    assert result(b=A, a=B) == pytest.approx([-0.2, 0.6])
    assert result(b=B) == [-1, 1]
    assert result(b=A, c=B) == pytest.approx([0.2, 0.4])
    optimizer.rule = "symmetric"
    assert result(b=A, c=B) == [0.5, 1.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"refresh_every": 0}, "whole number"),
        ({"refresh_every": 2.5}, "whole number"),
        ({"refresh_every": 2, "scope": "tensor"}, "scope='global'"),
        ({"refresh_every": 2, "rule": "graddrop"}, "has none"),
    ],
    ids=str,
)
def test_weights_that_cannot_be_reused_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        wrapped(zeros(2), **options)


# With what torch puts around a step

THREE_WAYS = pytest.mark.parametrize(
    ("round_", "options"),
    [
        (whole, {"rule": "famo"}),
        (at_features, {"rule": "nash_mtl"}),
        (whole, {"rule": "mgda", "refresh_every": 3}),
        (whole, {"rule": "nash_mtl", "refresh_every": 3}),
    ],
    ids=["loss rule", "features", "refresh with zero weights", "refresh"],
)


@THREE_WAYS
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "how", ["reentrant", "checkpoint", pytest.param("compiled", marks=needs_torch("2.1"))]
)
def test_checkpointed_and_compiled_trunks(round_, options, how):
    if how == "compiled":
        torch._dynamo.reset()

    def changed(optimizer, model, inputs):
        if "forward" not in vars(model.trunk):
            plain = model.trunk.forward
            model.trunk.forward = (
                torch.compile(plain, backend="aot_eager")
                if how == "compiled"
                else lambda x: checkpoint(plain, x, use_reentrant=how == "reentrant")
            )
        round_(optimizer, model, inputs.requires_grad_())

    assert_close(train(changed, **options).state_dict(), train(round_, **options).state_dict())


@needs_torch("2.1")
@pytest.mark.filterwarnings("ignore")
def test_a_model_compiled_whole_hides_its_features_but_not_its_heads():
    torch._dynamo.reset()

    def compiled(optimizer, model, inputs):
        def forward(inputs):
            features = model.trunk(inputs)
            return model.losses(features, inputs), features

        losses, features = torch.compile(forward, backend="aot_eager")(inputs)
        with pytest.raises(ValueError, match="heads outside"):
            optimizer.backward({**losses, "small": features.square().sum()}, features=features)
        optimizer.backward(losses)

    options = {"rule": "mgda", "refresh_every": 3}
    assert_close(train(compiled, **options).state_dict(), train(whole, **options).state_dict())


@needs_torch("2.3")
@THREE_WAYS
def test_a_grad_scaler_and_clipping(round_, options):
    def run(scaler, steps):
        model = ThreeTasks()
        inner = torch.optim.SGD(model.parameters(), lr=0.02)
        optimizer = ReconciledOptimizer(inner, scaler=scaler, **options)
        for step in steps:
            model.scale = lambda loss, step=step: scaler.scale(
                loss * (torch.inf if step < 0 else 1)
            )
            round_(optimizer, model, batch(abs(step)).double())
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return model.state_dict()

    # Three overflows, so that the refreshes fall on the same batches.
    scaled = run(torch.amp.GradScaler("cpu", growth_interval=2), [-1, -1, -1, 0, 1, 2, 3])
    assert_close(scaled, run(torch.amp.GradScaler("cpu", enabled=False), range(4)))


@THREE_WAYS
def test_a_run_resumes_between_any_two_steps(round_, options):
    def resumed(optimizer, model, inputs):
        fresh = ReconciledOptimizer(torch.optim.SGD(model.parameters(), lr=0.02), **options)
        fresh.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        round_(fresh, model, inputs)
        optimizer.load_state_dict(fresh.state_dict())

    found, expected = train(resumed, **options), train(round_, **options)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert found.passes == expected.passes
