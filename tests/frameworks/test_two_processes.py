"""Each framework's DDP on two gloo processes equals one process on the whole batches."""

import pytest
import torch

from tests.frameworks.plain import assert_same, make_net, plain_loop
from tests.frameworks.ranks import run_two_ranks


def test_two_ranks_equal_one_process(tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("lightning")
    first, second = run_two_ranks("tests.frameworks.two_processes", tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert list(first) == ["trainer", "fabric", "accelerate"]
    for weights in first.values():
        net = make_net()
        net.load_state_dict(weights)
        assert_same(net, plain_loop("pcgrad", accumulate=2), tolerance=1e-5)
