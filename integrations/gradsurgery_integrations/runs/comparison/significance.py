"""The test of which differences between recipes are more than seed noise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, stdev, variance
from typing import Any

from scipy import stats

LEVEL = 0.05


def against_first(samples: Sequence[Sequence[float]]) -> list[dict[str, Any]]:
    """Describe each variant's scores over seeds, and test them against the first variant's.

    Welch's test assumes neither equal spreads nor that a seed means the same in two recipes.
    Holm's correction keeps the chance of any false finding among these tests at LEVEL.
    """
    reference, *others = samples
    testable = len(reference) > 1
    p_values = _holm([_welch(sample, reference) for sample in others]) if testable else []
    padded = [None] * (len(samples) - len(p_values)) + p_values
    return [
        {
            "values": list(sample),
            "mean": fmean(sample),
            "sd": stdev(sample) if testable else None,
            "difference": fmean(sample) - fmean(reference),
            "p": p,
            "significant": p is not None and p < LEVEL,
        }
        for sample, p in zip(samples, padded, strict=True)
    ]


def _welch(first: Sequence[float], second: Sequence[float]) -> float:
    if variance(first) == variance(second) == 0:
        return float(math.isclose(first[0], second[0]))
    summaries = [f(sample) for sample in (first, second) for f in (fmean, stdev, len)]
    return float(stats.ttest_ind_from_stats(*summaries, equal_var=False).pvalue)


def _holm(p_values: list[float]) -> list[float]:
    adjusted, floor = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = adjusted[index] = max(floor, min(1.0, (len(p_values) - rank) * p_values[index]))
    return adjusted
