"""Saving and loading, and a state machine that sets the wrapper against a naive model."""

import contextlib
import copy
import io

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gradsurgery import ReconciledOptimizer, available_rules, make_rule, reconcile
from tests.core.helpers import (
    CLEARING,
    TORCH,
    TwoHeads,
    assert_same_parameters,
    batch,
    wrapped,
    zeros,
)


def stored(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **({"weights_only": True} if TORCH >= "1.13" else {}))


def build(several=False, **options):
    model = TwoHeads()
    parts = {"trunk": model.trunk, "heads": model.heads}
    inner = {name: torch.optim.Adam(part.parameters(), 0.05) for name, part in parts.items()}
    return model, ReconciledOptimizer(
        inner if several else torch.optim.Adam(model.parameters(), 0.05), **options
    )


def train(model, optimizer, steps, swap_at=None):
    for step in steps:
        if step == swap_at:
            optimizer.rule, optimizer.scope = make_rule("gradvac", beta=0.4), "global"
        losses = [*model(batch(step)), model(batch(step + 100))[0]]
        optimizer.backward([loss.square() for loss in losses])
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize(
    ("options", "swap_at"),
    [
        *(({"rule": name}, None) for name in available_rules()),
        ({"rule": "gradnorm", "alpha": 1}, None),
        ({"rule": "gradvac", "scope": "tensor"}, None),
        ({"rule": "dwa", "window": 2}, None),
        ({"rule": "config", "refresh_every": 4}, None),
        ({"rule": "famo", "refresh_every": 2}, None),
        ({"rule": "upgrad", "preference": (1, 2, 3)}, 1),
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(options, swap_at, several):
    model, optimizer = build(several, **options)
    train(model, optimizer, range(3), swap_at)
    saved = stored((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, range(3, 6))

    resumed, optimizer = build(several, **options)
    resumed.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(resumed, optimizer, range(3, 6))
    assert_same_parameters(resumed, model)


@pytest.mark.parametrize("several", [False, True])
def test_state_is_interchangeable_with_the_bare_optimizers(several):
    model, optimizer = build(several, rule="random")
    train(model, optimizer, range(2))
    saved, bare, again = (
        stored(optimizer.state_dict()),
        build(several)[1].optimizers,
        build(several)[1],
    )
    if several:
        for name, each in bare.items():
            each.load_state_dict(saved[name])
        again.load_state_dict({name: each.state_dict() for name, each in bare.items()})
    else:
        bare.load_state_dict(saved)
        again.load_state_dict(bare.state_dict())
    torch.testing.assert_close(
        list(again.state.values()), list(optimizer.state.values()), rtol=0, atol=0
    )


def test_another_rule_can_start_from_a_checkpoint():
    model, optimizer = build(rule="gradvac")
    train(model, optimizer, range(2))
    other = build(rule="random")[1]
    other.load_state_dict(optimizer.state_dict())
    assert (other.rule.name, other.rule.state) == ("random", {})


def test_state_that_does_not_fit_is_refused_before_anything_is_loaded():
    model, optimizer = build(several=True)
    train(model, optimizer, range(1))
    saved, fresh = optimizer.state_dict(), build(several=True)[1]
    for wrong, message in [
        ({**saved, "gradsurgery": {"version": 2}}, "format version 1, found 2"),
        (saved["trunk"], r"optimizers \['trunk', 'heads'\]"),
        ({**saved, "heads": wrapped(zeros(1)).state_dict()}, r"sizes \[4\] for 'heads'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fresh.load_state_dict(wrong)
    assert not fresh.state


def test_format_version_1_loads():
    optimizer = wrapped(zeros(1), rule="sum")
    ours = {
        "version": 1,
        "first_rule": {"name": "sum", "options": {}},
        "first_scope": None,
        "rule": {"name": "random", "options": {"seed": 3}},
        "scope": "tensor",
        "rule_state": {"rounds": 7},
    }
    optimizer.load_state_dict({**optimizer.optimizers.state_dict(), "gradsurgery": ours})
    assert optimizer.state_dict()["gradsurgery"] == ours


def test_state_from_before_a_rule_gained_an_option_loads():
    optimizer = wrapped(zeros(1), rule="cagrad", c=0.4)
    saved = optimizer.state_dict()
    saved["gradsurgery"]["first_rule"]["options"] = {"c": 0.4}
    saved["gradsurgery"]["rule"] = {"name": "fairgrad", "options": {"alpha": 3}}
    optimizer.load_state_dict(saved)
    assert optimizer.rule == make_rule("fairgrad", alpha=3)


def plus(first, second):
    return second if first is None else first if second is None else first + second


class Training(RuleBasedStateMachine):
    """The model keeps every gradient in plain lists, and calls `reconcile` on them."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)
        self.values = [self.random(4, 3), self.random(4), self.random(2)]
        self.rebuild(self.values)
        self.grads, self.model_rule = [None] * 3, make_rule("symmetric")
        self.apart, self.losses, self.kept = {}, {}, []

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def rebuild(self, values):
        groups = [{"params": [value.detach().clone().requires_grad_()]} for value in values]
        self.optimizer = ReconciledOptimizer(torch.optim.SGD(groups, lr=0.5))

    @property
    def parameters(self):
        return [group["params"][0] for group in self.optimizer.param_groups]

    def loss(self, name, misses):
        pulls = [self.random(*value.shape) for value in self.values]
        pulls[2] = None if name in misses else pulls[2]
        value = 1 + float(self.random()) ** 2
        self.apart[name] = list(map(plus, self.apart.get(name, [None] * 3), pulls))
        self.losses[name] = self.losses.get(name, 0) + value
        terms = zip(self.parameters, pulls)
        return value + sum(((p - p.detach()) * g).sum() for p, g in terms if g is not None)

    def end_round(self, defer):
        if not defer:
            results = reconcile(self.apart, self.model_rule, losses=self.losses)
            self.grads, self.apart, self.losses = list(map(plus, self.grads, results)), {}, {}

    names = st.lists(st.sampled_from("abcd"), min_size=1, unique=True)
    misses = st.sets(st.sampled_from("abcd"))

    @rule(
        names=names,
        misses=misses,
        defer=st.booleans(),
        exit_=st.sampled_from([None, None, "break", "raise"]),
        diagnose=st.booleans(),
        keep=st.booleans(),
    )
    def grouped(self, names, misses, defer, exit_, diagnose, keep):
        with contextlib.suppress(ZeroDivisionError):
            for name, _ in self.optimizer.grouped(
                dict.fromkeys([*names, "never"] if exit_ else names), defer=defer, diagnose=diagnose
            ):
                if name == "never":
                    if exit_ == "break":
                        break
                    raise ZeroDivisionError
                loss = self.loss(name, misses)
                self.optimizer.record_loss(loss)
                loss.backward()
                if keep:
                    gradients = [p.grad for p in self.parameters if p.grad is not None]
                    self.kept = self.kept[-9:] + [(each, each.clone()) for each in gradients]
        self.end_round(defer)

    @rule(names=names, misses=misses, defer=st.booleans(), diagnose=st.sampled_from([0, 0, 1]))
    def backward(self, names, misses, defer, diagnose):
        losses = {name: self.loss(name, misses) for name in names}
        self.optimizer.backward(losses, defer=defer, diagnose=diagnose)
        self.end_round(defer)

    @rule()
    def regularise(self):
        self.parameters[0].sum().backward()
        self.grads[0] = plus(self.grads[0], torch.ones_like(self.values[0]))

    @rule()
    def step(self):
        if self.apart:
            with pytest.raises(RuntimeError, match="kept apart"):
                self.optimizer.step()
        else:
            self.optimizer.step()
            self.values = [v if g is None else v - 0.5 * g for v, g in zip(self.values, self.grads)]

    @rule(way=st.sampled_from(list(CLEARING)))
    def clear(self, way):
        CLEARING[way](self.optimizer, self.parameters)
        self.grads = [None if p.grad is None else 0 * p.detach() for p in self.parameters]
        self.apart, self.losses = {}, {}

    @rule(extra=st.integers(0, 2))
    def densify(self, extra):
        for index in (0, 1):
            value = self.values[index] = torch.cat([self.values[index], self.values[index][:extra]])
            self.optimizer.state.pop(self.parameters[index], None)
            self.optimizer.param_groups[index]["params"][0] = value.clone().requires_grad_()
            for gradients in (self.grads, *self.apart.values()):
                gradients[index] = None
        if all(gradients[2] is None for gradients in self.apart.values()):
            self.apart, self.losses = {}, {}

    @precondition(lambda self: not self.apart)
    @rule(name=st.sampled_from(available_rules()))
    def swap_rule(self, name):
        self.optimizer.rule, self.model_rule = name, make_rule(name)

    @rule()
    def save_and_load(self):
        self.clear("wrapper")
        saved = stored(self.optimizer.state_dict())
        self.rebuild(self.parameters)
        self.optimizer.load_state_dict(saved)

    @rule()
    def duplicate(self):
        self.optimizer = copy.deepcopy(self.optimizer)

    @invariant()
    def agrees(self):
        torch.testing.assert_close([each.detach() for each in self.parameters], self.values)
        if not self.apart:
            torch.testing.assert_close([each.grad for each in self.parameters], self.grads)
        assert self.optimizer.rule.state == pytest.approx(self.model_rule.state)
        assert all(torch.equal(kept, copied) for kept, copied in self.kept)


TestTraining = pytest.mark.filterwarnings("ignore:.*without a round")(Training.TestCase)
TestTraining.settings = settings(max_examples=100, stateful_step_count=30)
