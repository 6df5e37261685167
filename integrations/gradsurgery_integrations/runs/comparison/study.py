"""A comparison and its folder. Each run is kept under a name made from its settings."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradsurgery_integrations.runs.comparison.pictures import galleries
from gradsurgery_integrations.runs.comparison.summary import COMPARISON_VERSION, summarise
from gradsurgery_integrations.runs.comparison.workers import run_tasks
from gradsurgery_integrations.runs.lock import locked
from gradsurgery_integrations.runs.report.comparison_page import comparison_page
from gradsurgery_integrations.runs.storage import read_json, write_json, write_text
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.recipes import require
from gradsurgery_integrations.training.run import METRICS_VERSION, identify, rehearse
from gradsurgery_integrations.training.settings import Settings


def compare(
    capture: Capture,
    variants: Mapping[str, Settings],
    out: Path,
    *,
    seeds: int = 3,
    jobs: int = 1,
    on_run: Callable[[int], object] = lambda done: None,
) -> tuple[dict[str, Any], Path]:
    """Train the runs that `out` lacks. Return the comparison and the path of its page.

    The comparison's JSON lies beside the page. A different comparison in the same folder shares
    the runs and gets its own two files, so nothing is overwritten.
    """
    require("seeds", seeds, seeds >= 1, "at least 1")
    require("jobs", jobs, jobs >= 1, "at least 1")
    require("variants", list(variants), len(variants) >= 1, "at least one recipe")
    if not capture.scored:
        raise ValueError("a comparison needs held-out views to score: leave out --train-on-all")
    with locked(out):
        paths = _train_missing(capture, variants, out, seeds, jobs, on_run)
        comparison = summarise(
            {name: [read_json(path, METRICS_VERSION) for path in paths[name]] for name in variants}
        )
        summary = _summary_path(out, comparison)
        write_json(summary, comparison)
        page = summary.with_suffix(".html")
        pictures = galleries(capture, {name: files[0] for name, files in paths.items()})
        write_text(page, comparison_page(comparison, capture.path.resolve().name, pictures))
    return comparison, page


def _train_missing(
    capture: Capture,
    variants: Mapping[str, Settings],
    out: Path,
    seeds: int,
    jobs: int,
    on_run: Callable[[int], object],
) -> dict[str, list[Path]]:
    """Return the files of each variant's runs, by seed."""
    paths: dict[str, list[Path]] = {name: [] for name in variants}
    missing: dict[Path, Settings] = {}
    for seed in range(seeds):
        for name, variant in variants.items():
            settings = replace(variant, seed=seed)
            identity = identify(capture, settings)
            path = out / "runs" / f"{_digest(identity)}.json"
            paths[name].append(path)
            if not _holds(path, METRICS_VERSION, {"settings": identity}):
                missing[path] = settings
    for settings in {replace(settings, seed=0): None for settings in missing.values()}:
        rehearse(capture, settings)  # a mistake in the last variant should not surface hours later
    tasks = [(settings, path) for path, settings in missing.items()]
    for done, _ in enumerate(run_tasks(capture, tasks, jobs), seeds * len(variants) - len(tasks)):
        on_run(done + 1)
    return paths


def _holds(path: Path, version: int, entries: dict[str, Any]) -> bool:
    """Whether `path` is a whole file of ours with these entries."""
    try:
        return entries.items() <= read_json(path, version).items()
    except (FileNotFoundError, ValueError):
        return False


def _digest(identity: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


def _summary_path(out: Path, comparison: dict[str, Any]) -> Path:
    """comparison.json, unless that holds something else: then comparison-2.json, and so on."""
    path, number = out / "comparison.json", 1
    while path.exists() or path.with_suffix(".html").exists():
        if _holds(path, COMPARISON_VERSION, comparison):
            break
        number += 1
        path = out / f"comparison-{number}.json"
    return path
