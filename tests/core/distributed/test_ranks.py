"""Gloo processes on loopback, started once and given one scenario after another."""

import multiprocessing
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.core.distributed import four_ranks, two_ranks
from tests.core.distributed.serving import serve
from tests.core.helpers import TwoHeads, batch, wrapped, zeros


def started(size, folder):
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(size)]
    workers = [
        context.Process(target=serve, args=(rank, size, folder / "store", end), daemon=True)
        for rank, (_, end) in enumerate(pipes)
    ]
    for worker in workers:
        worker.start()
    yield [pipe for pipe, _ in pipes]
    for worker in workers:
        worker.kill()


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    yield from started(2, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    yield from started(4, tmp_path_factory.mktemp("ranks"))


def run(pipes, scenarios, name):
    if name.startswith("fsdp") and torch.__version__ < "2.6":
        pytest.skip("this torch has no FSDP2")
    for pipe in pipes:
        pipe.send(scenarios[name])
    return [pipe.recv() if pipe.poll(120) else "The rank hangs." for pipe in pipes]


def test_ddp_with_a_single_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    try:
        model, alone = DistributedDataParallel(TwoHeads()), TwoHeads()
        for network in (model, model, alone, alone):
            wrapped(*network.parameters(), zeros(1)).backward(network(batch(0)))
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, alone)))


@pytest.mark.parametrize("name", two_ranks.scenario)
def test_two_ranks(two, name):
    failures = run(two, two_ranks.scenario, name)
    assert not any(failures), next(filter(None, failures))


@pytest.mark.parametrize("name", four_ranks.scenario)
def test_four_ranks(four, name):
    failures = run(four, four_ranks.scenario, name)
    assert not any(failures), next(filter(None, failures))
