"""The rules that use the losses, over many rounds, against autograd on each paper's loss."""

import collections
import io
import math

import pytest
import torch

from gradsurgery import ReconciledOptimizer

NAMES = "abc"
TARGETS = torch.tensor([[1.0, -2.0, 0.5], [0.3, 1.0, -1.0], [-1.5, 0.2, 2.0]]).double()
UNITS = dict(zip(NAMES, (0.2, 1.0, 5.0)))
ALL = ["abc"] * 10
COMING_AND_GOING = ["ab", "ba", "abc", "cb", "abc", "ac", "cab", "ab", "abc", "bc", "abc", "abc"]


def losses_at(x, step, names=NAMES):
    """Each step has its own batch. Each group has a head, `x[1]`, beside the trunk `x[0]`."""
    return {
        name: UNITS[name]
        * (x[0] * x[1][NAMES.index(name)] - TARGETS[NAMES.index(name)] - math.sin(step) / 4)
        .square()
        .mean()
        for name in names
    }


def parameters():
    return [torch.full((3,), value).double().requires_grad_() for value in (0.5, 1.0)]


def stacked(values):
    return torch.stack(list(values))


class Learnt:
    """One number for each group under Adam, which skips those without a gradient."""

    def __init__(self, start=0.0, **adam):
        self.values = {name: torch.tensor(start).double().requires_grad_() for name in NAMES}
        self.adam = torch.optim.Adam(self.values.values(), **adam)

    def of(self, names):
        return stacked(self.values[name] for name in names)

    def descend(self, loss):
        self.adam.zero_grad(set_to_none=True)
        loss.backward()
        self.adam.step()


def uncertainty(lr=0.025, initial=0.0):
    log_variances = Learnt(initial, lr=lr)

    def total(losses):
        values, s = stacked(losses.values()), log_variances.of(losses)
        log_variances.descend((values.detach() / s.exp() + s).sum() / 2)
        return (values / s.detach().exp()).sum() / 2

    return total


def dwa(window, temperature=2.0):
    seen = collections.defaultdict(list)

    def ratio(history):
        end = len(history) // window * window
        last, before = history[end - window : end], history[end - 2 * window : end - window]
        return sum(last) / sum(before) if end >= 2 * window else 1.0

    def total(losses):
        ratios = torch.tensor([ratio(seen[name]) for name in losses], dtype=torch.float64)
        for name, loss in losses.items():
            seen[name].append(loss.item())
        return len(losses) * (ratios / temperature).softmax(0) @ stacked(losses.values())

    return total


class Famo:
    def __init__(self, lr=0.025, gamma=0.01, min_losses=None):
        self.logits, self.last = Learnt(lr=lr, weight_decay=gamma), {}
        self.bounds = min_losses or dict.fromkeys(NAMES, 0)

    def update(self, losses):
        both = [name for name in losses if name in self.last]
        if both:
            progress = stacked(self.last[n] / (losses[n] - self.bounds[n]) for n in both).log()
            self.logits.descend(self.logits.of(both).softmax(0) @ progress.detach())
        self.last = {}

    def __call__(self, losses):
        self.update(losses)
        self.last = {name: loss - self.bounds[name] for name, loss in losses.items()}
        shares, excesses = self.logits.of(losses).detach().softmax(0), stacked(self.last.values())
        return shares @ excesses.log() / (shares / excesses).sum().detach()


def geometric():
    return lambda losses: stacked(losses.values()).prod() ** (1 / len(losses))


def stch(mu=1.0, preference=None, ideal=None, warmup=0, window=0):
    seen = collections.defaultdict(list)

    def plain(losses):
        wanted = {name: preference[name] if preference else 1 for name in losses}
        gaps = stacked(wanted[n] * (losses[n] - (ideal[n] if ideal else 0)) for n in losses)
        return mu * (gaps / sum(wanted.values()) / mu).logsumexp(0)

    def normalised(losses):
        ready = [name for name in losses if len(seen[name]) >= warmup + window]
        logs = [(losses[n] * window / sum(seen[n][warmup : warmup + window])).log() for n in ready]
        for name, loss in losses.items():
            seen[name].append(loss.item())
        total = sum(loss.log() for name, loss in losses.items() if name not in ready)
        return total + len(ready) * mu * (stacked(logs) / mu).logsumexp(0) if ready else total

    return normalised if window else plain


REFERENCES = {
    "uncertainty": uncertainty,
    "dwa": dwa,
    "famo": Famo,
    "geometric": geometric,
    "stch": stch,
}
CASES = [
    ("uncertainty", {}),
    ("uncertainty", {"lr": 0.3, "initial": -0.5}),
    ("dwa", {"window": 1}),
    ("dwa", {"window": 3, "temperature": 0.2}),
    ("famo", {}),
    ("famo", {"lr": 0.3, "gamma": 0.1, "min_losses": {"a": -1, "b": 0, "c": -0.2}}),
    ("geometric", {}),
    ("stch", {}),
    ("stch", {"mu": 0.3, "preference": dict(zip(NAMES, (9, 3, 1))), "ideal": UNITS}),
    ("stch", {"mu": 0.3, "warmup": 2, "window": 3}),
]
each_case = pytest.mark.parametrize(("rule", "options"), CASES, ids=str)
each_case_and_db_mtl = pytest.mark.parametrize(
    ("rule", "options"), [*CASES, ("db_mtl", {})], ids=str
)


def make(rule, options):
    x = parameters()
    return x, ReconciledOptimizer(torch.optim.SGD(x, 0.03), rule, **options)


def in_one_call(opt, losses):
    opt.backward(losses)


def in_turns(opt, losses):
    for _, loss in opt.grouped(losses):
        opt.record_loss(loss)
        loss.backward(retain_graph=True)


def in_micro_batches(opt, losses):
    """The last group joins the step late."""
    *early, late = losses
    opt.backward({name: losses[name] / 4 for name in early}, defer=True, retain_graph=True)
    opt.backward({name: loss * (1 if name == late else 0.75) for name, loss in losses.items()})


def train(x, opt, rounds, first_step=0, backward=in_one_call):
    for step, names in enumerate(rounds, first_step):
        backward(opt, losses_at(x, step, names))
        opt.step()
        opt.zero_grad()


def assert_same(found, expected, tolerance=1e-10):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@each_case
@pytest.mark.parametrize("rounds", [ALL, COMING_AND_GOING], ids=["all", "coming and going"])
@pytest.mark.parametrize("backward", [in_one_call, in_turns, in_micro_batches])
def test_follows_the_papers_loss(rule, options, rounds, backward):
    x, opt = make(rule, options)
    train(x, opt, rounds, backward=backward)
    expected, total = parameters(), REFERENCES[rule](**options)
    sgd = torch.optim.SGD(expected, 0.03)
    train(expected, sgd, rounds, backward=lambda _, losses: total(losses).backward())
    assert_same(x, expected)


def test_famo_can_learn_from_the_same_batch_instead():
    (x, opt), expected, famo = make("famo", {"lr": 0.3}), parameters(), Famo(lr=0.3)
    sgd = torch.optim.SGD(expected, 0.03)
    for step, names in enumerate(COMING_AND_GOING):
        train(x, opt, [names], step)
        train(expected, sgd, [names], step, lambda _, losses: famo(losses).backward())
        opt.rule.update(dict.fromkeys(names, math.nan))
        opt.rule.update(losses_at(x, step, names))
        famo.update(losses_at(expected, step, names))
    assert_same(x, expected)


@pytest.mark.parametrize("backward", [in_one_call, in_turns, in_micro_batches])
def test_db_mtl_balances_the_gradients_of_the_log_losses(backward):
    x, opt = make("db_mtl", {})
    for step, names in enumerate(COMING_AND_GOING):
        logs = [loss.log() for loss in losses_at(x, step, names).values()]
        pulls = stacked(torch.cat(torch.autograd.grad(each, x)) for each in logs)
        lengths = pulls.norm(dim=1)
        expected = torch.cat(x) - 0.03 * (lengths.max() / lengths) @ pulls
        train(x, opt, [names], step, backward)
        assert_same(torch.cat(x), expected)


@each_case_and_db_mtl
@pytest.mark.parametrize("saved_after", [1, 4, 7])
def test_resumes_from_saved_state(rule, options, saved_after):
    (x, opt), (resumed, new), file = make(rule, options), make(rule, options), io.BytesIO()
    train(x, opt, COMING_AND_GOING[:saved_after])
    torch.save(opt.state_dict(), file)
    new.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for copy, parameter in zip(resumed, x):
        copy.data.copy_(parameter)
    for run in ((x, opt), (resumed, new)):
        train(*run, COMING_AND_GOING[saved_after:], saved_after)
    assert_same(resumed, x, tolerance=0)


@each_case_and_db_mtl
@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("backward", [in_one_call, in_turns])
def test_a_loss_that_is_not_finite_shows_in_grad_and_is_forgotten(rule, options, value, backward):
    (x, opt), (expected, undisturbed) = make(rule, options), make(rule, options)
    for step in range(7):
        losses = losses_at(x, step)
        backward(opt, {**losses, "b": losses["b"] * value})
        assert not x[0].grad.isfinite().all()
        opt.zero_grad()
        train(x, opt, ALL[:1], step)
    train(expected, undisturbed, ALL[:7])
    assert_same(x, expected, tolerance=0)


@each_case_and_db_mtl
@pytest.mark.parametrize("backward", [in_one_call, in_turns])
def test_a_loss_of_zero_stops_no_other_group(rule, options, backward):
    def with_zeros(names):
        return lambda opt, losses: backward(
            opt, {name: loss * (name not in names) for name, loss in losses.items()}
        )

    x, opt = make(rule, options)
    train(x, opt, ALL[:3], backward=with_zeros("abc"))
    assert_same(x, parameters(), tolerance=0)
    train(x, opt, ALL, backward=with_zeros("b"))
    assert sum(losses_at(x, 0, "ac").values()) < 0.98 * sum(
        losses_at(parameters(), 0, "ac").values()
    )
    # Nor has its weight run away in the meantime.
    backward(opt, losses_at(x, 0))
    assert x[0].grad.norm() < 20
    assert all(map(math.isfinite, opt.rule.state.values()))


@pytest.mark.parametrize("rule", ["uncertainty", "dwa", "famo", "geometric", "db_mtl"])
def test_a_negative_loss_is_refused(rule):
    x, opt = make(rule, {})
    with pytest.raises(ValueError, match="not negative"):
        opt.backward([x[0].sum(), -x[0].sum()])
