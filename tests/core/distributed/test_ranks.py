"""Gloo processes on loopback, started once and given one scenario after another."""

import multiprocessing

import pytest
import torch

from tests.core.distributed import four_ranks, two_ranks
from tests.core.distributed.serving import serve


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


@pytest.mark.parametrize("name", two_ranks.scenario)
def test_two_ranks(two, name):
    failures = run(two, two_ranks.scenario, name)
    assert not any(failures), next(filter(None, failures))


@pytest.mark.parametrize("name", four_ranks.scenario)
def test_four_ranks(four, name):
    failures = run(four, four_ranks.scenario, name)
    assert not any(failures), next(filter(None, failures))
