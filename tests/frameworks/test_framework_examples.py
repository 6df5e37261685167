import pytest
import torch

from examples.toy_tasks import MultiTaskNet, batches
from gradsurgery import ReconciledOptimizer
from tests.examples.loading import example


def assert_equals_plain_loop(trained, steps, accumulate=1):
    torch.manual_seed(0)
    net = MultiTaskNet()
    optimizer = ReconciledOptimizer(torch.optim.Adam(net.parameters(), lr=1e-2), rule="pcgrad")
    for number, (points,) in enumerate(batches(steps * accumulate), start=1):
        defer = number % accumulate != 0
        optimizer.backward({task: x / accumulate for task, x in net(points).items()}, defer=defer)
        if not defer:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(trained.state_dict(), net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["with_lightning", "with_fabric"])
def test_lightning_examples(name):
    pytest.importorskip("lightning")
    assert_equals_plain_loop(example(name).main(steps=8, accelerator="cpu"), steps=8)


@pytest.mark.usefixtures("make_accelerator")
def test_accelerate_example():
    trained = example("with_accelerate").main(steps=8, accumulate=2, cpu=True)
    assert_equals_plain_loop(trained, steps=8, accumulate=2)
