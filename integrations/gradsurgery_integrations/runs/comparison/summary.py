"""Many runs' metrics condensed into the contents of comparison.json."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from gradsurgery_integrations.runs.comparison.significance import against_first

COMPARISON_VERSION = 1
Runs = Sequence[dict[str, Any]]


def summarise(results: Mapping[str, Runs]) -> dict[str, Any]:
    """`results` has each variant's runs, one per seed. The first variant is the reference."""
    everything = [run for runs in results.values() for run in runs]
    shared = {
        name: value
        for name, value in everything[0]["settings"].items()
        if all(run["settings"][name] == value for run in everything)
    }
    variants = [_describe(name, runs) for name, runs in results.items()]
    for metric in ("psnr", "ssim"):
        for variant, scores in zip(variants, _scores(list(results.values()), metric), strict=True):
            variant[metric] = scores
        if all("published" in run for run in everything):  # the first release kept none
            published = _published(list(results.values()), metric)
            for variant, scores in zip(variants, published, strict=True):
                variant[metric]["published"] = scores
    return {
        "version": COMPARISON_VERSION,
        "seeds": [run["settings"]["seed"] for run in next(iter(results.values()))],
        "settings": shared,
        "variants": variants,
    }


def _describe(name: str, runs: Runs) -> dict[str, Any]:
    histories = [run["history"] for run in runs]
    return {
        "name": name,
        "settings": {key: value for key, value in runs[0]["settings"].items() if key != "seed"},
        **{key: fmean(run[key] for run in runs) for key in ("gaussians", "seconds")},
        "curves": {
            "renders": [point["renders"] for point in histories[0]],
            "groups": {
                group: [[point["groups"][group]["psnr"] for point in seed] for seed in histories]
                for group in runs[0]["groups"]
            },
            "regime_mean": [[point["regime_mean"]["psnr"] for point in seed] for seed in histories],
        },
    }


def _scores(variants: list[Runs], metric: str) -> list[dict[str, Any]]:
    groups = {
        group: against_first([[run["groups"][group][metric] for run in runs] for runs in variants])
        for group in variants[0][0]["groups"]
    }
    means = against_first([[run["regime_mean"][metric] for run in runs] for runs in variants])
    views = against_first([[run[metric] for run in runs] for runs in variants])
    return [
        {
            "groups": {group: column[row] for group, column in groups.items()},
            "regime_mean": means[row],
            "all_views": views[row],
        }
        for row in range(len(variants))
    ]


def _published(variants: list[Runs], metric: str) -> list[dict[str, Any]]:
    scores = [[run["published"] for run in runs] for runs in variants]
    parts = {
        name: against_first([[run["test_sets"][name][metric] for run in runs] for runs in scores])
        for name in scores[0][0]["test_sets"]
    }
    views = against_first([[run[metric] for run in runs] for runs in scores])
    return [
        {"test_sets": {name: column[row] for name, column in parts.items()}, "all_views": overall}
        for row, overall in enumerate(views)
    ]
