"""Each framework's DDP on two gloo processes equals one process on the whole batches."""

import os
import subprocess
import sys

import pytest
import torch

from tests.frameworks.plain import assert_same, make_net, plain_loop


def test_two_ranks_equal_one_process(tmp_path, pytestconfig):
    pytest.importorskip("accelerate")
    pytest.importorskip("lightning")
    environment = os.environ | {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",  # unused: the ranks meet through a file
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.frameworks.two_processes", tmp_path],
            cwd=pytestconfig.rootpath,
            env=environment | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert list(first) == ["trainer", "fabric", "accelerate"]
    for weights in first.values():
        net = make_net()
        net.load_state_dict(weights)
        assert_same(net, plain_loop("pcgrad", accumulate=2), tolerance=1e-5)
