"""A full disk and exhausted memory get one line with a way forward, and cost no results."""

import numpy as np
import pytest
import torch

from gradsurgery_integrations.cli import main
from gradsurgery_integrations.runs import folder
from gradsurgery_integrations.training.trainer import Trainer
from tests.integrations.training.tiny_scene import write_scene


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    scene, out = write_scene(tmp_path_factory.mktemp("floor")), tmp_path_factory.mktemp("out")
    flags = ["--renders", "4", "--evaluations", "1", "--device", "cpu"]
    command = ["train", str(scene), "--out", str(out), *flags]
    assert main(command) == 0
    return command, out, {path: path.read_bytes() for path in out.rglob("*.*")}


def last_line(capsys):
    *progress, line = capsys.readouterr().err.splitlines()
    assert all("renders" in each for each in progress)
    return line


@pytest.mark.parametrize("full_at", ["checkpoint.pt", "splats.ply"])
def test_a_full_disk(trained, capsys, monkeypatch, full_at):
    def fill_disk(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    resource = pytest.importorskip("resource")
    command, _, files = trained
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if full_at == "checkpoint.pt":
        fill_disk()
    else:
        monkeypatch.setattr(folder, "_train_with_checkpoints", lambda r, *_: fill_disk(r.finish()))
    try:
        status = main([*command, "--overwrite"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    line = last_line(capsys)
    assert status == 1
    assert all(text in line for text in ("no room", full_at, "--resume"))
    assert {path: path.read_bytes() for path in files} == files


def on_a_gpu():
    raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nOf the")


@pytest.mark.parametrize("place", [(Trainer, "_step"), (torch, "load")], ids=["step", "load"])
@pytest.mark.parametrize("allocate", [lambda: torch.ones(2**58), lambda: np.ones(2**58), on_a_gpu])
def test_exhausted_memory(trained, capsys, monkeypatch, place, allocate):
    monkeypatch.setattr(*place, lambda *_, **__: allocate())
    assert main([*trained[0], "--resume" if torch in place else "--overwrite"]) == 1
    assert "--max-gaussians" in last_line(capsys)


def test_other_faults_keep_their_traceback(trained, monkeypatch):
    monkeypatch.setattr(Trainer, "_step", lambda _: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        main([*trained[0], "--overwrite"])
