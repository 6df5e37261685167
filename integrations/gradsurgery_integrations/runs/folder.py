"""One run with its folder: checkpoints on the way, and all the results at the end."""

from __future__ import annotations

import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

from gradsurgery_integrations.runs import results
from gradsurgery_integrations.runs.checkpoint import (
    load_checkpoint,
    read_checkpoint,
    save_checkpoint,
)
from gradsurgery_integrations.runs.exports import CAMERAS, PLY, PLY_TO_SPZ, SPZ
from gradsurgery_integrations.runs.lock import locked
from gradsurgery_integrations.runs.results import ANTIALIASED_PLY, METRICS, RENDERS
from gradsurgery_integrations.runs.results import REPORT as REPORT
from gradsurgery_integrations.runs.storage import require_folder
from gradsurgery_integrations.runs.tensorboard import TENSORBOARD, event_files, event_log
from gradsurgery_integrations.training.evaluation import Metrics
from gradsurgery_integrations.training.run import Run

CHECKPOINT = "checkpoint.pt"
REPLACEMENT = "replacement.partial"  # where a run that overwrites another lives until it is done
CHECKPOINT_SECONDS = 60.0

Existing = Literal["refuse", "resume", "overwrite"]


def check_folder(out: Path, existing: Existing) -> list[Path]:
    """Return the earlier results in `out`, or refuse if going on would lose them unasked."""
    require_folder(out)
    checkpoint = _checkpoint_in(out)
    names = (PLY, ANTIALIASED_PLY, SPZ, PLY_TO_SPZ, CAMERAS, METRICS, REPORT, RENDERS, TENSORBOARD)
    found = [path for path in (checkpoint, *map(out.joinpath, names)) if os.path.lexists(path)]
    if found and existing == "refuse":
        raise FileExistsError(
            f"{out} already holds results ({found[0].name}): "
            "pass --resume or --overwrite, or choose another --out"
        )
    if found and existing == "resume" and checkpoint not in found:
        raise FileExistsError(
            f"{out} holds results ({found[0].name}) but no {CHECKPOINT}: "
            "pass --overwrite, or choose another --out"
        )
    return found


def _require_apart(scene: Path, out: Path) -> None:
    """Refuse a folder in which our cameras.json would be taken for the scene's poses."""
    has_other_poses = any(scene.glob("sparse")) or any(scene.glob("transforms*.json"))
    if scene.resolve() in (out.resolve(), out.resolve() / CAMERAS) and not has_other_poses:
        raise ValueError(
            f"{out} holds the scene, whose poses a run's {CAMERAS} would replace: "
            "choose another --out"
        )


def saved_settings(out: Path) -> dict[str, Any] | None:
    """The settings of the run that resuming would continue. None if there is none."""
    path = _checkpoint_in(out)
    return read_checkpoint(path)["settings"] if path.exists() else None


def _checkpoint_in(out: Path) -> Path:
    replacement = out / REPLACEMENT / CHECKPOINT
    return replacement if replacement.exists() else out / CHECKPOINT


def train_to_folder(
    run: Run,
    out: Path,
    *,
    existing: Existing = "refuse",
    tensorboard: bool = False,
    on_step: Callable[[int], object] = lambda renders: None,
) -> Metrics:
    """Finish `run` and write its results. Ctrl-C saves a checkpoint, then raises as usual."""
    with locked(out):
        _require_apart(run.trainer.capture.path, out)
        found = check_folder(out, existing)
        resuming, checkpoint = bool(found) and existing == "resume", _checkpoint_in(out)
        if resuming:
            load_checkpoint(run, checkpoint)
            if checkpoint.parent == out and (metrics := _results_of(run, out)):
                _restore_missing(run, out, metrics)
                return metrics
        if not run.trainer.finished:
            run.warm_up()
        if not resuming:
            if found:
                checkpoint = out / REPLACEMENT / CHECKPOINT
                shutil.rmtree(checkpoint.parent, ignore_errors=True)
            save_checkpoint(run, checkpoint)
        events = event_log(checkpoint.parent, run.trainer.renders)
        with events if tensorboard else nullcontext(lambda point: None) as log:
            _train_with_checkpoints(run, checkpoint, on_step, log)
        with results.drafted(run, out) as (metrics, drafts), _deferred_interrupt():
            results.remove_results(out)
            if checkpoint.parent != out:
                _promote_replacement(out)
            for name in [*metrics["files"], METRICS]:
                results.move_in(drafts / name, out / name)
        return metrics


def _results_of(run: Run, out: Path) -> Metrics | None:
    """The metrics in `out`, if `run` has finished and they are its own."""
    metrics = results.stored_metrics(out) if run.trainer.finished else None
    return metrics if metrics and metrics["settings"].items() <= run.identity.items() else None


def _restore_missing(run: Run, out: Path, metrics: Metrics) -> None:
    missing = [name for name in results.listed_files(metrics) if not os.path.lexists(out / name)]
    if missing:
        with results.drafted(run, out) as (_, drafts):
            if ANTIALIASED_PLY in missing:
                shutil.copyfile(drafts / PLY, drafts / ANTIALIASED_PLY)
            for name in filter(lambda name: (drafts / name).exists(), missing):
                results.move_in(drafts / name, out / name)


def _promote_replacement(out: Path) -> None:
    try:
        read_checkpoint(out / CHECKPOINT)
    except (ValueError, OSError):
        results.set_aside(out / CHECKPOINT)
    for file in event_files(out):
        file.unlink()
    (out / REPLACEMENT / CHECKPOINT).replace(out / CHECKPOINT)
    for file in event_files(out / REPLACEMENT):
        results.move_in(file, out / TENSORBOARD / file.name)
    shutil.rmtree(out / REPLACEMENT)


def _train_with_checkpoints(
    run: Run, path: Path, on_step: Callable[[int], object], log: Callable[[Metrics], None]
) -> None:
    due, took = time.monotonic() + CHECKPOINT_SECONDS, 0.0

    def pause() -> bool:
        on_step(run.trainer.renders)
        return stop.is_set() or time.monotonic() >= due

    with _deferred_interrupt() as stop:
        while not run.trainer.finished:
            evaluated = len(run.history)
            run.advance(pause)
            for point in run.history[evaluated:]:
                log(point)
            if pause() or run.trainer.finished:
                stopping, started = stop.is_set(), time.monotonic()
                save_checkpoint(run, path)
                if stopping:
                    raise KeyboardInterrupt(f"saved {path}; add --resume to continue")
                # Millions of Gaussians take a while to save: keep that to 5% of the time.
                # It takes two slow saves, or a disk that stalled once would leave hours unsaved.
                now = time.monotonic()
                took_before, took = took, now - started
                due = now + max(CHECKPOINT_SECONDS, 20 * min(took_before, took))


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into a flag, so that the step in hand can end."""
    stop = threading.Event()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    on_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
