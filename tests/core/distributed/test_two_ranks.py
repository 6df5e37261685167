"""Two gloo processes on loopback, started once and given one scenario after another."""

import multiprocessing

import pytest
import torch

from tests.core.distributed.scenarios import SCENARIOS, serve


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    context, store = (
        multiprocessing.get_context("spawn"),
        tmp_path_factory.mktemp("ranks") / "store",
    )
    pipes = [context.Pipe() for _ in range(2)]
    workers = [
        context.Process(target=serve, args=(rank, store, pipes[rank][1]), daemon=True)
        for rank in range(2)
    ]
    for worker in workers:
        worker.start()
    yield [pipe for pipe, _ in pipes]
    for worker in workers:
        worker.kill()


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(ranks, name):
    if name.startswith("fsdp") and torch.__version__ < "2.6":
        pytest.skip("this torch has no FSDP2")
    for pipe in ranks:
        pipe.send(name)
    failures = [pipe.recv() if pipe.poll(120) else "The rank hangs." for pipe in ranks]
    assert not any(failures), "\n".join(filter(None, failures))
