"""What each of two ranks runs."""

import contextlib
import copy
import functools
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from gradsurgery import ReconciledOptimizer, make_rule, reconcile
from gradsurgery._distributed import ddp as ddp_modules
from gradsurgery_integrations.cameras import AltitudeBalancedSampler
from tests.core.distributed.serving import Scenarios, assert_same_on_all_ranks
from tests.core.helpers import (
    A,
    B,
    TwoHeads,
    assert_same_parameters,
    assign,
    batch,
    pull,
    wrapped,
    zeros,
)

scenario = Scenarios()


def three_losses(model, inputs):
    first, second = model(inputs)
    return [first, second, 0.3 * first - second]


def train_alone(steps=3, micro_batches=1, **options):
    """One process on both ranks' data."""
    model = TwoHeads()
    optimizer = ReconciledOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.1), distributed="local", **options
    )
    for step in range(steps):
        for micro in range(micro_batches):
            optimizer.backward(
                three_losses(model, batch(10 * step + micro)), defer=micro < micro_batches - 1
            )
        optimizer.step()
        optimizer.zero_grad()
    return model


def own_half(rank, seed):
    return batch(seed).chunk(2)[rank]


@scenario(
    grouped={},
    shared={"shared": True},
    random={"shared": True, "rule": "pcgrad"},
    graddrop={"rule": "graddrop"},
    sum={"shared": True, "rule": "sum"},
    rows={"scope": "row"},
    bucket_views={"ddp": {"gradient_as_bucket_view": True}},
    find_unused={"shared": True, "ddp": {"find_unused_parameters": True}},
    no_sync={"sync": False},
    shared_no_sync={"shared": True, "sync": False},
    accumulation={"shared": True, "micro_batches": 2},
)
def ddp(rank, shared=False, sync=True, micro_batches=1, ddp=None, **options):
    model = DDP(TwoHeads(), **(ddp or {}))
    optimizer = ReconciledOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), **options)
    for step in range(3):
        for micro in range(micro_batches):
            inputs, defer = own_half(rank, 10 * step + micro), micro < micro_batches - 1
            with model.no_sync() if defer or not sync else contextlib.nullcontext():
                if shared:
                    optimizer.backward(three_losses(model, inputs), defer=defer)
                else:
                    for task, _ in optimizer.grouped(range(3), defer=defer):
                        three_losses(model, inputs)[task].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_on_all_ranks(model.parameters())
    assert_same_parameters(
        model.module, train_alone(3, micro_batches, **options), rtol=1e-4, atol=1e-5
    )


@scenario()
def ddp_around_rounds(rank):
    """Plain passes, unsynced earlier gradient and another optimizer's parameters agree."""
    model = DDP(TwoHeads(), gradient_as_bucket_view=True)
    alone = TwoHeads()
    for network, optimizer, data in [
        (model, wrapped(*model.module.trunk.parameters()), functools.partial(own_half, rank)),
        (alone, wrapped(*alone.trunk.parameters(), distributed="local"), batch),
    ]:
        for _ in range(2):
            sum(network(data(0))).backward()
            with network.no_sync() if network is model else contextlib.nullcontext():
                sum(network(data(1))).backward()
            optimizer.backward(network(data(2)))
    assert_same_on_all_ranks(parameter.grad for parameter in model.parameters())
    torch.testing.assert_close(
        [p.grad for p in model.parameters()],
        [p.grad for p in alone.parameters()],
        rtol=1e-4,
        atol=1e-5,
    )


@scenario()
def replicated_with_gaps_sparsity_and_losses(rank):
    x, table, unused = zeros(2), zeros(4, 2), zeros(1)
    optimizer = wrapped(x, table, unused, rule="gradnorm", alpha=1, distributed="replicated")
    for name, gradient in optimizer.grouped([A, B]):
        optimizer.record_loss(1 + rank + name)
        if rank == name:
            (2 * x @ gradient).backward()
        nn.functional.embedding(torch.tensor(rank), table, sparse=True).dot(gradient).backward()
    rows = [torch.stack([each, each, 0 * each, 0 * each]) / 2 for each in (A, B)]
    expected = reconcile([[A, rows[0]], [B, rows[1]]], "gradnorm")
    torch.testing.assert_close([x.grad, table.grad.to_dense()], expected)
    assert table.grad.is_sparse
    assert unused.grad is None
    assert list(optimizer.rule.state.values()) == [1.5, 2.5]


@scenario(
    tensor={},
    whole={"rule": "cagrad"},
    rows={"scope": "row"},
    random={"rule": "random"},
    empty={"rule": "mgda", "split": 0},
)
def sharded_gaussians(rank, split=11, **options):
    """Beside a replicated network, as gsplat has its pose and appearance modules."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(30, 3), (30,), (2, 4)]
    groups = [[torch.randn(shape, generator=generator) for shape in shapes] for _ in range(3)]
    own = slice(split) if rank == 0 else slice(split, None)
    local = [[group[0][own], group[1][own], group[2]] for group in groups]
    network = DDP(nn.Linear(4, 2, bias=False))
    parameters = [zeros(*each.shape) for each in local[0][:2]] + [network.module.weight]

    sent, all_reduce = [], dist.all_reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dist,
            "all_reduce",
            lambda tensor, *a, **k: sent.append(tensor) or all_reduce(tensor, *a, **k),
        )
        assign(wrapped(*parameters, distributed="sharded", **options), parameters, local)
    losses, grams, network = (3, 2), (3, 3), (2, 4)
    shapes = {each.shape[-2:] for each in sent if each.is_floating_point()}
    assert shapes <= {losses, grams, network}
    assert max(tensor.numel() for tensor in sent) <= 27
    expected = reconcile(groups, **options)
    torch.testing.assert_close(
        [p.grad for p in parameters], [expected[0][own], expected[1][own], expected[2]]
    )


@scenario()
def an_overflow_in_one_shard_leaves_every_ranks_state_alone(rank):
    x = zeros(2, 2)
    optimizer = wrapped(x, rule="random", scope="row", distributed="sharded")
    pull(optimizer, x, [A * (torch.inf if rank else 1), B])
    assert optimizer.rule.state == {}


def sharded_model():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = TwoHeads(), init_device_mesh("cpu", (2,))
    fully_shard(model.trunk, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@scenario(
    grouped={},
    shared={"shared": True, "rule": "mgda"},
    mean={"rule": "mean"},
    rows={"scope": "row"},
    accumulation={"micro_batches": 2, "rule": "pcgrad"},
)
def fsdp(rank, shared=False, micro_batches=1, **options):
    model = sharded_model()
    optimizer = ReconciledOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), **options)
    for step in range(3):
        for micro in range(micro_batches):
            inputs, defer = own_half(rank, 10 * step + micro), micro < micro_batches - 1
            if shared:
                optimizer.backward(three_losses(model, inputs))
            else:
                for task, _ in optimizer.grouped(range(3), defer=defer):
                    three_losses(model, inputs)[task].backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = {name: value.full_tensor() for name, value in model.state_dict().items()}
    torch.testing.assert_close(
        whole, train_alone(3, micro_batches, **options).state_dict(), rtol=1e-4, atol=1e-5
    )


@scenario()
def fsdp_without_gradient_sync_is_refused(rank):
    model = sharded_model()
    optimizer = wrapped(*model.parameters())

    def run():
        for task, _ in optimizer.grouped(range(2)):
            model.set_requires_gradient_sync(task == 1)
            sum(model(own_half(rank, 0))).backward()

    with pytest.raises(RuntimeError, match="gradient sync"):
        run()


@scenario()
def disagreements_are_refused_on_every_rank(rank):
    x, longer = zeros(2), zeros(2 + rank)
    for parameter, groups, options, message in [
        (x, [A, B][: 1 + rank], {}, "their groups"),
        (x, {rank: A, "b": B}, {}, "their groups"),
        (x, [A, B], {"rule": make_rule("random", seed=rank)}, "their rule"),
        (longer, [1, 2], {}, "number or shapes"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            pull(wrapped(parameter, distributed="replicated", **options), parameter, groups)


@scenario()
def a_rank_that_leaves_early_does_not_hang_the_other(rank):
    model = DDP(TwoHeads())
    optimizer = wrapped(*model.parameters())

    def step():
        for task, _ in optimizer.grouped(range(2)):
            model(own_half(rank, 0))[task].backward()
            if rank == 0:
                break
        optimizer.step()

    with pytest.raises(RuntimeError, match="their groups"):
        step()


@scenario()
def what_cannot_be_known_or_done_is_refused(rank):
    x = zeros(2)
    with pytest.raises(RuntimeError, match="distributed='sharded'"):
        pull(wrapped(x), x, [A, B])
    model = DDP(TwoHeads(), static_graph=True)
    with pytest.raises(RuntimeError, match="static_graph"):
        list(wrapped(*model.parameters()).grouped(range(2)))
    if rank == 0:
        optimizer = copy.deepcopy(wrapped(x, distributed="local"))
        (y,) = optimizer.param_groups[0]["params"]
        pull(optimizer, y, [A, B])
        assert y.grad.tolist() == [0.5, 1.5]


@scenario()
def the_sampler_gives_each_rank_its_own_views(rank):
    sampler, drawn = AltitudeBalancedSampler(labels=[0] * 4 + [1] * 4), [None, None]
    dist.all_gather_object(drawn, [view for _ in range(2) for view in next(sampler).values()])
    assert sorted(drawn[0] + drawn[1]) == list(range(8))


@scenario(frozen={}, copied={"how": "copied"}, named={"how": "named"}, older={"how": "older"})
def ddp_is_found(rank, how="frozen"):
    model, options = DDP(nn.Linear(2, 2, bias=False)), {}
    if how == "copied":
        model = copy.deepcopy(model)
    gc.freeze()
    if how in ("named", "older"):
        ddp_modules.MODULES.clear()
        options = {"distributed": nn.Sequential(model)} if how == "named" else {}
    if how == "older":
        ddp_modules._note_older_modules()
    optimizer, outputs = wrapped(*model.parameters(), rule="sum", **options), model(A * rank + B)
    for _, output in optimizer.grouped(outputs):
        output.backward(retain_graph=True)
    gc.unfreeze()
    assert model.module.weight.grad.tolist() == [[-0.5, 1]] * 2
