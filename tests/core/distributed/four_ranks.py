"""What each of four ranks runs: rounds of one pass, against one process with the whole batch."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from gradsurgery import ReconciledOptimizer
from tests.core.distributed.serving import Scenarios, assert_same_on_all_ranks
from tests.core.helpers import ThreeTasks, batch, wrapped

scenario = Scenarios()
RANKS, STEPS = 4, 4
WAYS = {
    "mean": {"rule": "mean"},
    "random": {"rule": "random"},
    "famo": {"rule": "famo"},
    "features": {"rule": "fairgrad", "at_features": True},
    "features by row": {"rule": "nash_mtl", "scope": "row", "at_features": True},
    "refresh": {"rule": "config", "refresh_every": 3},
    "refresh with zero weights": {"rule": "mgda", "refresh_every": 3},
}
VARIANTS = {
    **WAYS,
    **{f"{name}, accumulated": {**options, "micro_batches": 2} for name, options in WAYS.items()},
}


def train(model, rank, at_features=False, micro_batches=1, labelled=range(RANKS), **options):
    """Only the ranks in `labelled` have labels for task "c". A rank of None stands in for all."""
    place = {"distributed": "local"} if rank is None else {}
    inner = torch.optim.SGD(model.parameters(), lr=0.02)
    optimizer = ReconciledOptimizer(inner, **{**options, **place})
    for step in range(STEPS):
        for micro in range(micro_batches):
            inputs, defer = batch(10 * step + micro, 3 * RANKS).double(), micro < micro_batches - 1
            if rank is None:
                features = model.trunk(inputs)
                parts = list(map(model.losses, features.chunk(RANKS), inputs.chunk(RANKS)))
                losses = {name: sum(part[name] for part in parts) / RANKS for name in "ab"}
                losses["c"] = sum(parts[each]["c"] for each in labelled) / RANKS
            else:
                unsynced = defer and isinstance(model, DDP)
                with model.no_sync() if unsynced else contextlib.nullcontext():
                    losses, features = model(inputs.chunk(RANKS)[rank])
                losses["c"] = losses["c"] if rank in labelled else 0.0
            optimizer.backward(losses, features=features if at_features else None, defer=defer)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    return model


def assert_as_alone(state, **options):
    expected = train(ThreeTasks(), None, **options).state_dict()
    torch.testing.assert_close(state, expected, rtol=1e-8, atol=1e-10)


@scenario(
    **VARIANTS,
    **{f"{name}, few labels": {**options, "labelled": [2]} for name, options in VARIANTS.items()},
    no_labels={"rule": "dwa", "labelled": []},
    find_unused={"rule": "famo", "labelled": [2], "ddp": {"find_unused_parameters": True}},
    bucket_views={**WAYS["refresh"], "ddp": {"gradient_as_bucket_view": True}},
)
def ddp(rank, ddp=None, **options):
    model, hook_calls = DDP(ThreeTasks(), **(ddp or {})), []

    def hook(group, bucket):
        hook_calls.append(bucket.index())
        return allreduce_hook(group, bucket)

    model.register_comm_hook(None, hook)
    train(model, rank, **options)
    assert_same_on_all_ranks(model.parameters())
    assert_as_alone(model.module.state_dict(), **options)
    waits_for_a_head = "labelled" in options and not ddp
    needs_all_losses_first = options["rule"] == "famo" and "micro_batches" in options
    if not (waits_for_a_head or needs_all_losses_first or options["rule"] == "mgda"):
        assert hook_calls.count(0) >= (2 if "refresh_every" in options else STEPS)


@scenario(**WAYS)
def replicated(rank, **options):
    model = train(ThreeTasks(), rank, distributed="replicated", labelled=[1, 2], **options)
    assert_as_alone(model.state_dict(), labelled=[1, 2], **options)


@scenario()
def two_rounds_on_one_forward_pass_are_both_averaged(rank):
    model = DDP(ThreeTasks())
    optimizer, losses = wrapped(*model.parameters(), rule="sum"), model(batch(rank).double())[0]
    optimizer.backward(losses, retain_graph=True)
    once = [each.grad.clone() for each in model.parameters()]
    optimizer.backward(losses)
    assert_same_on_all_ranks(once)
    torch.testing.assert_close([each.grad / 2 for each in model.parameters()], once)
    with pytest.raises(ValueError, match="every rank"):
        optimizer.backward({"a": 0.0})


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = ThreeTasks(), init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.trunk, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@scenario(**VARIANTS)
def fsdp(rank, **options):
    state = train(sharded(), rank, **options).state_dict()
    assert_as_alone({name: value.full_tensor() for name, value in state.items()}, **options)


@scenario()
def fsdp_with_labels_on_some_ranks_is_refused(rank):
    with pytest.raises(RuntimeError, match="constant on some ranks"):
        train(sharded(), rank, rule="sum", labelled=[0])
