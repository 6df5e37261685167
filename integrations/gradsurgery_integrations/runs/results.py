"""The results in a run's folder: which files are ours, and how new ones take their place.

`metrics.json` lists the other results with their checksums, and is the last to arrive. A file that
it does not vouch for is never deleted: if one is in the way, it is renamed.
"""

from __future__ import annotations

import filecmp
import hashlib
import itertools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradsurgery_integrations.runs.exports import (
    CAMERAS,
    PLY,
    PLY_TO_SPZ,
    SPZ,
    write_model,
    write_renders,
)
from gradsurgery_integrations.runs.report.run_page import run_page
from gradsurgery_integrations.runs.storage import read_json, write_json, write_text
from gradsurgery_integrations.training.evaluation import Metrics
from gradsurgery_integrations.training.run import METRICS_VERSION, Run

METRICS, REPORT, RENDERS = "metrics.json", "report.html", "test_renders"
ANTIALIASED_PLY = "splats_antialiased.ply"  # the first release's name for the trained model
_DRAFTS = ".results.partial"


@contextmanager
def drafted(run: Run, out: Path) -> Iterator[tuple[Metrics, Path]]:
    """A finished run's metrics, and a temporary folder in `out` with all of its results."""
    drafts = out / _DRAFTS
    shutil.rmtree(drafts, ignore_errors=True)  # a killed run's
    try:
        metrics = run.metrics() | write_model(run.trainer, drafts)
        write_renders(run.trainer, metrics, drafts / RENDERS)
        write_text(drafts / REPORT, run_page(run.trainer, metrics))
        metrics["files"] = {name: _checksum(drafts / name) for name in listed_files(metrics)}
        write_json(drafts / METRICS, metrics)
        yield metrics, drafts
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def stored_metrics(out: Path) -> Metrics | None:
    """The folder's metrics.json, if it is one of ours."""
    with suppress(ValueError, OSError):
        metrics = read_json(out / METRICS, METRICS_VERSION)
        with suppress(LookupError, TypeError):
            listed_files(metrics)
            return metrics if isinstance(metrics["settings"], dict) else None
    return None


def listed_files(metrics: Metrics) -> list[str]:
    """The results that belong to these metrics. An edited list cannot name other places."""
    models = [name for name in (PLY, ANTIALIASED_PLY) if name in metrics["plys"]]
    models += [SPZ, PLY_TO_SPZ, CAMERAS] if "spz" in metrics else []
    renders = [Path(view["file"]).name for view in metrics["views"] if "file" in view]
    return [*models, REPORT, *(f"{RENDERS}/{name}" for name in renders if name.endswith(".png"))]


def remove_results(out: Path) -> None:
    """Delete the results that are as we wrote them, and set aside those that were edited."""
    metrics = stored_metrics(out)
    if metrics is None:
        return
    for name in listed_files(metrics):
        path = out / name
        if path.is_file() and _is_unedited(path, metrics.get("files", {}).get(name), out / METRICS):
            path.unlink()
        else:
            set_aside(path)
    (out / METRICS).unlink()
    with suppress(OSError):
        (out / RENDERS).rmdir()


def _is_unedited(path: Path, checksum: str | None, metrics_file: Path) -> bool:
    if checksum is not None:
        return _checksum(path) == checksum
    # Format 1 has no checksums, but only the report was written after metrics.json.
    return path.name == REPORT or path.stat().st_mtime <= metrics_file.stat().st_mtime


def move_in(source: Path, target: Path) -> None:
    """Move a file to `target`, setting aside anything else that is there."""
    if not target.parent.is_dir():
        set_aside(target.parent)
        target.parent.mkdir()
    if not (target.is_file() and filecmp.cmp(source, target, shallow=False)):
        set_aside(target)
    shutil.move(source, target)


def set_aside(path: Path) -> None:
    """Rename `path`, if it exists, to a free name such as splats.kept.ply."""
    if not os.path.lexists(path):
        return
    marks = itertools.chain(["kept"], (f"kept-{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{path.stem}.{mark}{path.suffix}") for mark in marks)
    free = next(name for name in names if not os.path.lexists(name))
    path.rename(free)
    logging.getLogger(__name__).warning(
        "%s is not as gradsurgery wrote it, so it is kept as %s.", path, free.name
    )


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:16]
