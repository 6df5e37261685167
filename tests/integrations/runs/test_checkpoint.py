"""Checkpoints that are damaged, or were written in an earlier format."""

import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
from PIL import Image

from gradsurgery_integrations.runs import folder, results
from gradsurgery_integrations.runs.checkpoint import (
    load_checkpoint,
    read_checkpoint,
    save_checkpoint,
)
from gradsurgery_integrations.runs.comparison.study import compare
from tests.integrations.training.tiny_scene import load, short_run, write_scene

# The first release wrote it after 20 renders of `format_1_run`, and went on to this score.
FORMAT_1, FORMAT_1_PSNR = Path(__file__).with_name("format_1.pt"), 4.5473


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return load(write_scene(tmp_path_factory.mktemp("floor")))


def format_1_run(capture, **options):
    return short_run(capture, renders=60, cap=32, **options)


def test_format_1_goes_on_as_it_was_started_through_later_resumes(capture, tmp_path, monkeypatch):
    def interrupt(renders):
        if renders == 30 and not stopped:
            stopped.append(renders)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(results, "run_page", lambda *_: "")
    shutil.copyfile(FORMAT_1, tmp_path / "checkpoint.pt")
    stopped = []
    with pytest.raises(KeyboardInterrupt):
        folder.train_to_folder(
            format_1_run(capture), tmp_path, existing="resume", on_step=interrupt
        )
    assert read_checkpoint(tmp_path / "checkpoint.pt")["version"] == 2
    metrics = folder.train_to_folder(format_1_run(capture), tmp_path, existing="resume")
    assert metrics["psnr"] == pytest.approx(FORMAT_1_PSNR, abs=2e-3)
    assert read_checkpoint(FORMAT_1)["settings"].items() <= metrics["settings"].items()


def test_format_1_still_refuses_what_it_recorded_otherwise(capture):
    with pytest.raises(ValueError, match=r": seed was 0, now 1$"):
        load_checkpoint(format_1_run(capture, seed=1), FORMAT_1)
    with pytest.raises(ValueError, match="train_on_all was False, now True"):
        load_checkpoint(format_1_run(load(capture.path, train_on_all=True)), FORMAT_1)


@pytest.mark.parametrize("part", ["intrinsics", "photos", "masks"])
def test_resuming_and_comparing_notice_a_changed_part_of_the_scene(tmp_path, part):
    def runs_after_comparing(run):
        compare(run.trainer.capture, {"one": run.trainer.settings}, tmp_path / "out", seeds=1)
        return len(list(tmp_path.glob("out/runs/*.json")))

    scene = write_scene(tmp_path / "scene", masks=True)
    before = short_run(load(scene), renders=2)
    save_checkpoint(before, tmp_path / "checkpoint.pt")
    assert runs_after_comparing(before) == 1
    if part == "intrinsics":
        (scene / "sparse/0/cameras.txt").write_text("1 PINHOLE 24 16 30 30 12 8\n")
    else:
        path = scene / {"photos": "images", "masks": "masks"}[part] / "05.png"
        Image.new("RGB", (24, 16), "white").save(path)
    after = short_run(load(scene), renders=2)
    with pytest.raises(ValueError, match=f"{part} was"):
        load_checkpoint(after, tmp_path / "checkpoint.pt")
    assert runs_after_comparing(after) == 2


def test_a_changed_byte_anywhere_is_refused_or_changes_nothing(tmp_path):
    def split(content):
        trainer = content["run"]["trainer"]
        tensors = trainer.pop("backbone"), trainer.pop("randomness")
        return tensors, repr(content)

    original, path, places = FORMAT_1.read_bytes(), tmp_path / "checkpoint.pt", random.Random(0)
    tensors, rest = split(read_checkpoint(FORMAT_1))
    refusals = []
    for place in places.sample(range(len(original)), 150):
        changed = bytearray(original)
        changed[place] ^= 1 << places.randrange(8)
        path.write_bytes(changed)
        try:
            found = split(read_checkpoint(path))
        except ValueError as error:
            refusals.append(str(error))
        else:
            torch.testing.assert_close(found[0], tensors, rtol=0, atol=0)
            assert found[1] == rest
    assert len(refusals) > 75
    assert all("damaged" in message for message in refusals)


def test_foreign_checkpoints_are_refused(capture, tmp_path):
    run, path = short_run(capture), tmp_path / "checkpoint.pt"
    save_checkpoint(run, path)
    for damaged in (path.read_bytes()[:5000], b"", b"hello"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load_checkpoint(run, path)
    for content, message in [
        ({"version": 3}, "version 3"),
        ({"version": 1}, "not a gradsurgery checkpoint"),
        ([1], "no format"),
        (Path, "damaged"),  # loading it would run code
    ]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=message):
            load_checkpoint(run, path)
