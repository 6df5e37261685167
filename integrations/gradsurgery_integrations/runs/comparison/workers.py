"""Runs in worker processes, each of which loads the scene once."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from gradsurgery_integrations.runs.comparison.pictures import keep_pictures
from gradsurgery_integrations.runs.storage import write_json
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import DataOptions, Settings, differences

EVALUATIONS = 8
Task = tuple[Settings, Path]


def run_tasks(capture: Capture, tasks: Sequence[Task], jobs: int) -> Iterator[None]:
    """Train each task and write its metrics to its path. Yields as each one ends."""
    jobs = min(jobs, len(tasks))
    if jobs <= 1:
        for task in tasks:
            _train(capture, task)
            yield
        return
    context = multiprocessing.get_context("spawn")  # CUDA and thread pools do not survive a fork
    lifeline, held = context.Pipe(duplex=False)
    threads = max(1, torch.get_num_threads() // jobs)
    with ProcessPoolExecutor(jobs, context, _start_worker, (threads, lifeline)) as pool:
        try:
            scene = capture.path, capture.options, capture.sfm_folder, capture.identity()
            futures = [pool.submit(_work, *scene, task) for task in tasks]
            for future in as_completed(futures):
                yield future.result()
        except BrokenProcessPool as error:
            raise ChildProcessError(
                "a worker process died, perhaps for lack of memory: run again with fewer --jobs"
            ) from error
        finally:
            held.close()


def _train(capture: Capture, task: Task) -> None:
    settings, path = task
    run = Run(capture, settings, evaluations=EVALUATIONS)
    metrics = run.finish()
    if settings.seed == 0:
        keep_pictures(run.trainer, metrics, path)
    write_json(path, metrics)


def _start_worker(threads: int, lifeline: Connection) -> None:
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        # The pipe closes when the parent is done, interrupted or killed.
        lifeline.poll(None)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()


_load_once = cache(Capture)


def _work(
    path: Path, options: DataOptions, sfm_folder: Path | None, identity: dict[str, Any], task: Task
) -> None:
    capture = _load_once(path, options, sfm_folder)
    if changed := differences(identity, capture.identity()):
        raise ValueError(f"{path} changed while the comparison ran: {changed}")
    _train(capture, task)
