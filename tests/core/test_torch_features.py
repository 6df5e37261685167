"""The wrapper in place of any optimizer, with everything that torch puts around one."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.checkpoint import checkpoint

from gradsurgery import ReconciledOptimizer
from tests.core.helpers import (
    RECONCILED,
    TORCH,
    A,
    B,
    TwoHeads,
    assert_same_parameters,
    batch,
    needs_torch,
    pull,
    reconcile_by_hand,
    wrapped,
    zeros,
)

OPTIMIZERS = [
    pytest.param(kind, {form: True} if form else {}, id=f"{name} {form}")
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and name not in ("Optimizer", "SparseAdam", "LBFGS")
    for form in ("", "foreach", "fused")
    if not form or form in inspect.signature(kind).parameters
]


def make_scaler(device, **options):
    if TORCH < "2.3":
        pytest.skip("this torch has no GradScaler for every device")
    return torch.amp.GradScaler(device.type, **options)


def skip_if_unfused(options, device):
    if options.get("fused") and (device.type == "cpu" and TORCH < "2.4"):
        pytest.skip("this torch has no fused steps on a CPU")


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
@pytest.mark.parametrize("with_rounds", [True, False])
def test_every_optimizer_steps_as_it_does_unwrapped(kind, options, with_rounds):
    skip_if_unfused(options, torch.device("cpu"))
    ours, theirs = TwoHeads(), TwoHeads()
    chosen = [
        [p for p in model.parameters() if p.dim() == 2 or kind.__name__ != "Muon"]
        for model in (ours, theirs)
    ]
    wrapper, bare = (
        ReconciledOptimizer(kind(chosen[0], lr=0.01, **options)),
        kind(chosen[1], lr=0.01, **options),
    )
    assert isinstance(wrapper, torch.optim.Optimizer)
    for step in range(3):
        if with_rounds:
            wrapper.backward(ours(batch(step)))
            reconcile_by_hand(theirs(batch(step)), chosen[1])
        else:
            for model in (ours, theirs):
                sum(model(batch(step))).backward()
        for optimizer in (wrapper, bare):
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
    assert_same_parameters(ours, theirs, **({"rtol": 1e-5, "atol": 1e-6} if with_rounds else {}))
    assert not torch.equal(ours.trunk[0].weight, TwoHeads().trunk[0].weight)


def test_sparse_adam_leaves_unseen_rows_alone():
    table = nn.Embedding.from_pretrained(torch.zeros(4, 2), freeze=False, sparse=True)
    optimizer = ReconciledOptimizer(torch.optim.SparseAdam(table.parameters(), lr=0.1))
    optimizer.backward([table(torch.tensor(1)) @ A, table(torch.tensor([1, 2])).sum(0) @ B])
    optimizer.step()
    expected = torch.tensor([[0, 0], [-0.1, -0.1], [0.1, -0.1], [0, 0]])
    torch.testing.assert_close(table.weight.detach(), expected)


def test_lbfgs_runs_rounds_in_its_closure():
    x = zeros(2)
    optimizer = ReconciledOptimizer(torch.optim.LBFGS([x]))

    def closure():
        optimizer.zero_grad()
        losses = list((x - torch.tensor([3.0, 4.0])).square())
        optimizer.backward(losses)
        return sum(losses)

    assert optimizer.step(closure).item() == 25
    assert x.tolist() == pytest.approx([3, 4])
    with pytest.raises(ValueError, match="on its own"):
        ReconciledOptimizer([torch.optim.LBFGS([x]), torch.optim.SGD([zeros(1)], lr=1)]).step(
            closure
        )


def test_several_optimizers_are_reconciled_jointly_and_share_one_closure():
    x, y, calls = zeros(), zeros(), []
    optimizer = ReconciledOptimizer(
        [torch.optim.SGD([x], lr=1), torch.optim.SGD([y], lr=2)], scope="global"
    )

    def closure():
        calls.append(optimizer.backward([x + y, y - 3 * x]))
        return "loss"

    with torch.no_grad():
        assert optimizer.step(closure=closure) == "loss"
    assert (x.item(), y.item(), len(calls)) == pytest.approx((1.6, -6.4, 1))


@pytest.mark.parametrize("count", [1, 2])
def test_custom_step_arguments_arrive(count):
    class Masked(torch.optim.SGD):
        def step(self, mask, rate=1):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= rate * mask * parameter.grad

    parameters = [zeros(2) for _ in range(count)]
    optimizer = ReconciledOptimizer([Masked([each], lr=1) for each in parameters])
    optimizer.backward([sum(parameters) @ A, sum(parameters) @ B])
    optimizer.step(torch.tensor([False, True]), rate=2)
    assert [each.tolist() for each in parameters] == [[0, -3]] * count


SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [1, 3]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=2),
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.5),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 9),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, 9),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0),
    "SequentialLR": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.StepLR(o, 1)], [2]
    ),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(
        [schedulers.LinearLR(o), schedulers.StepLR(o, 1)]
    ),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.5),
}


@needs_torch("2.0")
def test_the_list_of_schedulers_is_complete():
    assert set(schedulers.__all__) - {"LRScheduler"} <= set(SCHEDULERS)


@pytest.mark.filterwarnings("error:Detected call of", "error:Seems like")
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("on", ["wrapper", "inner", "several"])
def test_every_scheduler(name, on):
    if name != "SWALR" and not hasattr(schedulers, name):
        pytest.skip("this torch lacks the scheduler")

    def train(wrap):
        x, y = zeros(2), zeros(2)
        scheduled = stepped = torch.optim.SGD(
            [{"params": [x]}, {"params": [y]}], lr=0.1, momentum=0.9
        )
        if wrap and on == "several":
            scheduled = stepped = ReconciledOptimizer(
                [torch.optim.SGD([p], lr=0.1, momentum=0.9) for p in (x, y)]
            )
        elif wrap:
            stepped = ReconciledOptimizer(stepped)
            scheduled = stepped if on == "wrapper" else scheduled
        scheduler = SCHEDULERS[name](scheduled)
        for _ in range(5):
            x.grad, y.grad = A.clone(), B.clone()
            stepped.step()
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
        return x.tolist(), y.tolist()

    assert train(wrap=True) == train(wrap=False)


def test_groups_and_state_stay_live_after_loading():
    x, y = zeros(2), zeros(2)
    inner = torch.optim.Adam([x])
    optimizer = ReconciledOptimizer(inner)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["lr"] = 7
    optimizer.add_param_group({"params": [y], "lr": 2})
    optimizer.backward([(x + y) @ A, (x + y) @ B])
    optimizer.step()
    assert (x.tolist(), y.tolist()) == (pytest.approx([-7, -7]), pytest.approx([-2, -2]))
    assert optimizer.state is inner.state
    assert optimizer.defaults is inner.defaults
    assert set(inner.state[x]) == {"step", "exp_avg", "exp_avg_sq"}


def test_the_joint_state_of_several_optimizers_can_be_rekeyed():
    x, y = zeros(2), zeros(2)
    inner = {"x": torch.optim.Adam([x]), "y": torch.optim.Adam([y])}
    optimizer = ReconciledOptimizer(inner)
    assert optimizer.state.get(y) is None
    optimizer.backward([(x + y) @ A, (x + y) @ B])
    optimizer.step()
    stored = optimizer.state.pop(y)
    grown = optimizer.param_groups[1]["params"][0] = zeros(2)
    optimizer.state[grown] = stored
    assert inner["y"].state[grown] is stored
    assert (len(optimizer.state), y in optimizer.state) == (2, False)
    with pytest.raises(ValueError, match="needs one optimizer"):
        optimizer.add_param_group({"params": [zeros(1)]})


@needs_torch("2.1")
@pytest.mark.parametrize("count", [1, 3])
def test_hooks(count):
    optimizer = ReconciledOptimizer([torch.optim.SGD([zeros(1)], lr=1) for _ in range(count)])
    calls, events = (
        [],
        [
            f"{call}_{when}"
            for call in ("step", "state_dict", "load_state_dict")
            for when in ("pre", "post")
        ],
    )
    handles = [
        getattr(optimizer, f"register_{event}_hook")(lambda *_, event=event: calls.append(event))
        for event in events
    ]
    for _ in range(2):
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        for handle in handles:
            handle.remove()
    assert calls == events[:2] + events[2:4] * count + events[4:] * count


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_copy_is_independent_even_with_a_scheduler_and_deferred_groups(duplicate):
    x = zeros(2)
    optimizer, step = wrapped(x), ReconciledOptimizer.step
    schedulers.StepLR(optimizer, 1)
    pull(optimizer, x, {"a": A}, defer=True)
    y, twin = duplicate((x, optimizer))
    pull(twin, y, {"b": B})
    twin.step()
    twin.zero_grad()
    assert (x.tolist(), (-y).tolist()) == ([0, 0], RECONCILED)
    assert ReconciledOptimizer.step is step


def test_a_proxy_that_subclasses_the_wrapper_shares_its_state():
    class Proxy(ReconciledOptimizer):
        def __init__(self, target):
            self.target = target

        def __getattr__(self, name):
            return getattr(self.target, name)

    x = zeros(2)
    optimizer = wrapped(x, rule="sum")
    Proxy(optimizer).rule = "symmetric"
    pull(Proxy(optimizer), x, {"a": A}, defer=True)
    pull(optimizer, x, {"b": B})
    assert x.grad.tolist() == RECONCILED


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rule": "nash_mtl"},
        {"rule": "fairgrad"},
        {"eps": 0.1},
        {"rule": "gradvac"},
        {"rule": "gradnorm", "alpha": 1},
        {"rule": "graddrop"},
    ],
    ids=str,
)
def test_a_grad_scaler_changes_nothing_but_skips_an_overflow(options, clip, fused, device):
    skip_if_unfused({"fused": fused}, device)

    def train(scaler, steps):
        model = TwoHeads().to(device)
        inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, fused=fused)
        optimizer = ReconciledOptimizer(inner, scaler=scaler, **options)
        for step in steps:
            losses = [loss + 9 for loss in model(batch(step or 0).to(device))]
            optimizer.backward(
                [scaler.scale(loss * (torch.inf if step is None else 1)) for loss in losses]
            )
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert not hasattr(inner, "grad_scale")
        return model

    scaled = train(make_scaler(device, growth_interval=2), [0, None, 1, 2, 3])
    assert_same_parameters(
        scaled, train(make_scaler(device, enabled=False), range(4)), rtol=1e-5, atol=1e-6
    )


def test_a_fused_optimizer_behind_a_proxy_gets_unscaled_gradients():
    class Proxy(torch.optim.Optimizer):
        def __init__(self, target):
            self.target, self.step = target, target.step

        def __getattr__(self, name):
            return getattr(self.target, name)

    skip_if_unfused({"fused": True}, torch.device("cpu"))
    x, scaler = zeros(2), make_scaler(torch.device("cpu"))
    optimizer = ReconciledOptimizer(Proxy(torch.optim.SGD([x], lr=1, fused=True)))
    optimizer.backward([scaler.scale(x @ A), scaler.scale(x @ B)])
    scaler.step(optimizer)
    assert (-x).tolist() == RECONCILED


def test_a_non_finite_head_leaves_the_rules_state_alone():
    x, head = zeros(2), zeros()
    optimizer = wrapped(x, head, rule="gradvac")
    optimizer.backward([x @ A + head * torch.inf, x @ B])
    assert (optimizer.rule.state, head.grad.item()) == ({}, torch.inf)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("rule", ["symmetric", "aligned_mtl", "graddrop"])
def test_a_round_inside_autocast(rule, device):
    ours, theirs = TwoHeads().to(device), TwoHeads().to(device)
    with torch.autocast(device.type, torch.bfloat16):
        wrapped(*ours.parameters(), rule=rule).backward(ours(batch(0).to(device)))
        reconcile_by_hand(theirs(batch(0).to(device)), theirs.parameters(), rule)
    torch.testing.assert_close(ours.trunk[0].weight.grad, theirs.trunk[0].weight.grad)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "how", ["checkpoint", "reentrant", "compiled", "compiled shared", "compiled step"]
)
def test_checkpointed_and_compiled_models(how):
    if "compiled" in how:
        if TORCH < "2.1":
            pytest.skip("this torch has no compiler")
        torch._dynamo.reset()
    ours, theirs = TwoHeads(), TwoHeads()
    optimizer = wrapped(*ours.parameters())

    def checkpointed(inputs):
        reentrant = how == "reentrant"
        return checkpoint(
            lambda x: tuple(ours(x)), inputs.requires_grad_(), use_reentrant=reentrant
        )

    forward = ours if how == "compiled step" else checkpointed
    if how in ("compiled", "compiled shared"):
        forward = torch.compile(ours, backend="aot_eager")

    def step(inputs):
        if how == "compiled":
            for task, _ in optimizer.grouped(range(2)):
                forward(inputs)[task].backward()
        else:
            optimizer.backward(forward(inputs))

    for seed in range(2):
        optimizer.zero_grad()
        (torch.compile(step, backend="aot_eager") if how == "compiled step" else step)(batch(seed))
        reconcile_by_hand(theirs(batch(seed)), theirs.parameters())
        torch.testing.assert_close(
            [p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()]
        )
