"""Training under torchrun, on gloo, against one process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradsurgery_integrations.cli import main
from gradsurgery_integrations.cli.train import TrainCommand
from tests.integrations.training import two_ranks
from tests.integrations.training.tiny_scene import load, write_scene


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_scene(folder / "scene", rgba=True)  # few and transparent photos: every random draw
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    done = subprocess.run(
        [
            *torchrun,
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            "-m",
            two_ranks.__name__,
            folder,
        ],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return folder, done


@pytest.fixture
def as_rank(monkeypatch):
    def become(rank):
        for name, value in {"TORCHELASTIC_RUN_ID": "x", "RANK": rank, "WORLD_SIZE": 2}.items():
            monkeypatch.setenv(name, str(value))

    return become


def test_two_ranks_end_with_one_process_s_very_model(launched):
    folder, done = launched
    shared, capture = torch.load(folder / "results.pt", weights_only=True), load(folder / "scene")
    assert len(shared["default"]["backbone"]["params"]["means"]) > 300  # it has densified
    for case in two_ranks.CASES:
        torch.testing.assert_close(
            shared[case], two_ranks.trained(case, capture), rtol=0, atol=0, msg=case
        )
    assert done.stderr.count("models differ") == 1  # the case that is made to

    assert done.stdout.count("Rendering 2 views per step") == done.stdout.count("Report: ") == 1
    assert json.loads((folder / "out" / "metrics.json").read_text())["ranks"] == 2
    (folder / "alone").mkdir()
    shutil.copy(folder / "out" / "checkpoint.pt", folder / "alone")
    command = ["train", str(folder / "scene"), "--out", str(folder / "alone"), *two_ranks.FLAGS]
    assert main([*command, "--resume"]) == 0
    plys = [(folder / name / "splats.ply").read_bytes() for name in ("out", "alone")]
    assert plys[0] == plys[1]


def test_fewer_views_than_ranks_are_refused(as_rank, tmp_path):
    as_rank(0)
    command = TrainCommand.defaults(["--recipe", "vanilla"])
    with pytest.raises(ValueError, match="started with --views-per-step 1"):
        command._fit_to_ranks({"views_per_step": 1})
    with pytest.raises(ValueError, match="leaves some of the 2 ranks without a view"):
        TrainCommand(tmp_path, tmp_path, method=two_ranks.RECIPES["vanilla"]).run()


def test_another_command_is_refused_once(as_rank, capsys):
    for rank, status in enumerate([1, 0]):
        as_rank(rank)
        assert main(["compare", "scene"]) == status
    assert capsys.readouterr().err.count("run compare without torchrun") == 1
