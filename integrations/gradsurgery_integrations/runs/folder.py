"""One run with its folder: checkpoints on the way, and all the outputs at the end."""

from __future__ import annotations

import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from gradsurgery_integrations.runs.checkpoint import load_checkpoint, save_checkpoint
from gradsurgery_integrations.runs.exports import (
    ANTIALIASED_PLY,
    PLY,
    write_plys,
    write_renders,
)
from gradsurgery_integrations.runs.report.run_page import run_page
from gradsurgery_integrations.runs.storage import require_folder, write_json, write_text
from gradsurgery_integrations.training.evaluation import Metrics
from gradsurgery_integrations.training.run import Run

CHECKPOINT, METRICS, REPORT = "checkpoint.pt", "metrics.json", "report.html"
RENDERS, TENSORBOARD = "test_renders", "tensorboard"
CHECKPOINT_SECONDS = 60.0

Existing = Literal["refuse", "resume", "overwrite"]


def check_folder(out: Path, existing: Existing) -> list[Path]:
    """Return the earlier results in `out`, or refuse if going on would lose them unasked."""
    require_folder(out)
    names = (CHECKPOINT, PLY, ANTIALIASED_PLY, METRICS, REPORT, RENDERS, TENSORBOARD)
    found = [out / name for name in names if (out / name).exists()]
    if found and existing == "refuse":
        raise FileExistsError(
            f"{out} already holds results ({found[0].name}): "
            "pass --resume or --overwrite, or choose another --out"
        )
    if found and existing == "resume" and out / CHECKPOINT not in found:
        raise FileExistsError(f"{out} holds results ({found[0].name}) but no {CHECKPOINT}")
    return found


def train_to_folder(
    run: Run,
    out: Path,
    *,
    existing: Existing = "refuse",
    tensorboard: bool = False,
    on_step: Callable[[int], object] = lambda renders: None,
) -> Metrics:
    """Finish `run` and write its outputs. Ctrl-C saves a checkpoint, then raises as usual."""
    found = check_folder(out, existing)
    if found and existing == "resume":
        load_checkpoint(run, out / CHECKPOINT)
    run.warm_up()
    if existing == "overwrite":
        _remove(found)
    save_checkpoint(run, out / CHECKPOINT)
    with _logger(out / TENSORBOARD if tensorboard else None, run.trainer.renders) as log:
        _train_with_checkpoints(run, out / CHECKPOINT, on_step, log)
    metrics = run.metrics()
    metrics["plys"] = write_plys(run.trainer, out)
    # A PLY holds float32, too coarse for map coordinates: georeferenced scenes load shifted.
    metrics["ply_origin"] = run.trainer.capture.scene.origin.tolist()
    write_renders(run.trainer, metrics, out / RENDERS)
    write_json(out / METRICS, metrics)
    write_text(out / REPORT, run_page(run.trainer, metrics))
    return metrics


def _train_with_checkpoints(
    run: Run, path: Path, on_step: Callable[[int], object], log: Callable[[Metrics], None]
) -> None:
    due = time.monotonic() + CHECKPOINT_SECONDS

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
                now = time.monotonic()
                due = now + max(CHECKPOINT_SECONDS, 20 * (now - started))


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


@contextmanager
def _logger(folder: Path | None, renders: int) -> Iterator[Callable[[Metrics], None]]:
    if folder is None:
        yield lambda point: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def log(point: Metrics) -> None:
        scalars = {key: point[key] for key in ("psnr", "ssim", "gaussians")}
        for name, group in point["groups"].items():
            scalars |= {f"psnr/{name}": group["psnr"], f"ssim/{name}": group["ssim"]}
        for name, rate in point.get("conflict_rate", {}).items():
            scalars[f"conflict_rate/{name}"] = rate
        for tag, value in scalars.items():
            writer.add_scalar(tag, value, point["renders"])
        writer.flush()

    # purge_step hides what a killed run logged after its last checkpoint.
    with SummaryWriter(str(folder), purge_step=renders + 1) as writer:
        yield log


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
