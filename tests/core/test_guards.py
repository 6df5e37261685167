"""Programs that would otherwise step with a wrong gradient, and say nothing."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

from gradsurgery import ReconciledOptimizer, reconcile
from tests.core.helpers import (
    CLEARING,
    RECONCILED,
    A,
    B,
    needs_torch,
    pull,
    reconcile_by_hand,
    wrapped,
    zeros,
)


@pytest.mark.parametrize("way", CLEARING)
@pytest.mark.parametrize("rule", ["symmetric", "mean"])
@pytest.mark.parametrize("regularised", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_any_clearing_drops_deferred_groups(way, rule, regularised, dtype):
    x, empty = zeros(2, dtype=dtype), zeros(0)
    optimizer = wrapped(x, empty, rule=rule)
    stale = {name: (x.float() @ A + empty.sum()) * torch.nan for name in "abc"}
    optimizer.backward(stale, defer=True)
    CLEARING[way](optimizer, [x, empty])
    if regularised:
        x.sum().backward()
    optimizer.backward({"a": x.float() @ A, "b": x.float() @ B})
    assert torch.equal(x.grad.float(), reconcile([A, B], rule) + regularised)


def test_clearing_some_parameters_keeps_the_others_groups():
    first, second = nn.Linear(2, 1, bias=False), nn.Linear(2, 1, bias=False)
    optimizer = wrapped(first.weight, second.weight)
    optimizer.backward({"a": first(A) + second(A)}, defer=True)
    first.zero_grad()
    optimizer.backward({"b": first(B) + second(B)})
    assert (first.weight.grad.tolist(), second.weight.grad.tolist()) == ([[-1, 1]], [RECONCILED])


@pytest.mark.parametrize("way", [None, "inner", "inner, to zeros"])
def test_deferred_sparse_groups_stay_on_their_rows(way):
    table = nn.Embedding(5, 2, sparse=True)
    optimizer = wrapped(table.weight)
    optimizer.backward({"a": table(torch.tensor(3)) @ A}, defer=True)
    if way:
        CLEARING[way](optimizer, [table.weight])
    optimizer.backward({"b": table(torch.tensor(3)) @ B})
    found = table.weight.grad.coalesce()
    assert found.indices().tolist() == [[3]]
    assert found.values().tolist() == [B.tolist() if way else RECONCILED]


@pytest.mark.parametrize("clear_between", [False, True])
@pytest.mark.parametrize("then", ["step", "inner step", "round"])
def test_passes_that_miss_their_round_are_refused_at_any_step(then, clear_between):
    x = zeros(2)
    optimizer = wrapped(x)
    pull(optimizer, x, [A, B])
    optimizer.zero_grad(set_to_none=False)
    turns = list(optimizer.grouped([A, B]))
    if clear_between:
        optimizer.zero_grad()
    for _, gradient in turns:
        (x @ gradient).backward()
    calls = {
        "step": optimizer.step,
        "inner step": optimizer.optimizers.step,
        "round": lambda: pull(optimizer, x, [A, B]),
    }
    with pytest.raises(RuntimeError, match="gradient arrived after it"):
        calls[then]()
    assert (x.tolist(), x.grad.tolist()) == ([0, 0], [0, 1])


def test_a_later_round_may_be_empty():
    x = zeros(2)
    optimizer = wrapped(x)
    pull(optimizer, x, [A, B])
    list(optimizer.grouped([A, B]))
    optimizer.step()
    assert (-x).tolist() == RECONCILED


@pytest.mark.parametrize("with_round", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_stepping_on_and_on_without_a_round_is_pointed_out_once(with_round, inner):
    x = zeros(2)
    optimizer = wrapped(x)
    if with_round:
        pull(optimizer, x, [A, B])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(60):
            (optimizer.optimizers if inner else optimizer).step()
    assert sum("without a round" in str(each.message) for each in said) == (not with_round)


def test_an_optimizer_that_replaces_another_is_guarded_too():
    x, inner = zeros(2), {"x": torch.optim.SGD([zeros(2)], lr=1)}
    optimizer = ReconciledOptimizer(inner)
    inner["x"] = torch.optim.SGD([x], lr=1)
    pull(optimizer, x, [A, B], defer=True)
    with pytest.raises(RuntimeError, match="kept apart"):
        inner["x"].step()


@needs_torch("2.3")
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"rule": "nash_mtl"}, {"eps": 0.1}, {"rule": "stch"}, {"rule": "gradnorm", "alpha": 1}],
    ids=str,
)
def test_a_rule_that_needs_the_loss_scale_refuses_to_step_without_it(options, inner):
    x = zeros(2)
    for enabled in (False, True):
        optimizer, scaler = wrapped(x, **options), torch.amp.GradScaler("cpu", enabled=enabled)
        optimizer.backward([scaler.scale(9 + x @ A), scaler.scale(9 + x @ B)])
        stepped, before = optimizer.optimizers if inner else optimizer, x.tolist()
        if enabled:
            with pytest.raises(RuntimeError, match="scaler="):
                scaler.step(stepped)
        else:
            scaler.step(stepped)
        assert (x.tolist() == before) == enabled


@needs_torch("2.1")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("warmed_up", [False, True])
def test_a_compiled_model_takes_a_short_last_batch(warmed_up):
    """Also if it has trained without the wrapper, and so has a backward pass for single use."""
    torch._dynamo.reset()
    if hasattr(torch._functorch.config, "donated_buffer"):
        torch._functorch.config.donated_buffer = True
    net = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 2))
    model = torch.compile(net, backend="aot_eager")
    if warmed_up:
        model(torch.randn(8, 4)).sum().backward()
    optimizer = wrapped(*net.parameters(), rule="upgrad")
    for size in (8, 5):
        inputs = torch.randn(size, 4)
        optimizer.zero_grad()
        optimizer.backward(model(inputs).square().mean(0))
        found = [each.grad for each in net.parameters()]
        reconcile_by_hand(net(inputs).square().mean(0), net.parameters(), "upgrad")
        torch.testing.assert_close(found, [each.grad for each in net.parameters()])


def test_a_schedule_free_optimizer_is_switched_through_the_wrapper():
    schedulefree = pytest.importorskip("schedulefree")

    def train(wrap):
        x, y = zeros(2), zeros(2)
        inner = [schedulefree.AdamWScheduleFree([x], lr=0.1), torch.optim.SGD([y], lr=0.1)]
        optimizer = ReconciledOptimizer(inner)
        switched = optimizer if wrap else inner[0]
        switched.train()
        for _ in range(3):
            optimizer.backward([(x + y) @ A, (x + y) @ B])
            optimizer.step()
        while_training = x.tolist()
        switched.eval()
        assert x.tolist() != while_training
        return x.tolist()

    assert train(wrap=True) == train(wrap=False)
    assert not hasattr(wrapped(zeros(1)), "eval")


def test_kernels_run_where_they_cannot_be_cached(monkeypatch):
    numba = pytest.importorskip("numba", "0.59")
    from numba.core import caching

    from gradsurgery._kernels.numba_runtime import cached

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "save", full_disk)
    assert cached(numba.njit(lambda value: value + 1))(1) == 2
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", full_disk)
    assert cached(numba.njit(lambda value: value + 2))(1) == 3


def test_torch_may_rename_its_private_names():
    program = """
import torch
x = torch.zeros(2, requires_grad=True)
inner = torch.optim.SGD([x], lr=1)
for owner, name in [(torch._C, "_storage_Use_Count"), (torch, "_foreach_add_"),
                    (torch, "_foreach_mul_"), (torch, "_foreach_copy_")]:
    vars(owner).pop(name, None)
import gradsurgery
for rule in ("symmetric", "mean"):
    for _, view in gradsurgery.ReconciledOptimizer(inner, rule).grouped([[1.0, 0], [-1.0, 1]]):
        (x @ torch.tensor(view)).backward()
print(x.grad.tolist())
"""
    environment = {**os.environ, "GRADSURGERY_KERNELS": "torch"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
    assert printed.decode().strip() == "[0.5, 2.0]"
