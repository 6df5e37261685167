"""Clusters in the values of one quantity, as ranks: 0 is the lowest cluster."""

from __future__ import annotations

import numpy as np

from gradsurgery_integrations.cameras.geometry.arrays import Floats, Ints, sample_indices, spread

MIN_DISTANCE_RATIO = 1.8
_MIN_FURTHER_RATIO = 2.1  # each regime past two costs a render per step, so it must be plainer


def kmeans(values: Floats, groups: int) -> Ints:
    """Least-squares clusters, by dynamic programming over a sample, so with no local optimum."""
    ordered = np.sort(values[sample_indices(len(values), 1000)])
    groups = min(groups, 1 + int((np.diff(ordered) > 1e-9 * np.abs(ordered).max()).sum()))
    sums = np.concatenate([[0], np.cumsum(ordered - ordered.mean())])
    ends = np.arange(len(sums))
    sizes = ends - ends[:, None]
    gain = np.where(sizes > 0, (sums - sums[:, None]) ** 2 / np.maximum(sizes, 1), -np.inf)
    best, starts = gain[0], []
    for _ in range(groups - 1):
        totals = best[:, None] + gain
        starts.append(totals.argmax(axis=0))
        best = totals.max(axis=0)
    edges = [len(ordered)]
    for start in reversed(starts):
        edges.append(start[edges[-1]])
    means = np.array([part.mean() for part in np.split(ordered, edges[:0:-1])])
    return np.searchsorted((means[1:] + means[:-1]) / 2, values)


def gaussian_mixture(values: Floats, groups: int) -> Ints:
    """The likeliest component of a mixture fitted by EM from the k-means clusters."""
    ranks = kmeans(values, groups)
    if not ranks.any():
        return ranks
    values = (values - values.mean()) / values.std()
    chosen = sample_indices(len(values), 5000)
    sample = values[chosen, None]
    membership = np.eye(ranks.max() + 1)[ranks[chosen]]
    for _ in range(100):
        sizes = membership.sum(axis=0) + 1e-12
        means = (membership * sample).sum(axis=0) / sizes
        variances = (membership * (sample - means) ** 2).sum(axis=0) / sizes + 1e-4
        logits = _log_densities(sample, sizes, means, variances)
        membership = np.exp(logits - logits.max(axis=1, keepdims=True))
        membership /= membership.sum(axis=1, keepdims=True)
    # Unclipped, a wide component would claim the far tail of a narrow one.
    inside = values.clip(means.min(), means.max())[:, None]
    likeliest = _log_densities(inside, sizes, means, variances).argmax(axis=1)
    ranked: Ints = means.argsort().argsort()[likeliest]
    return ranked


def _log_densities(values: Floats, sizes: Floats, means: Floats, variances: Floats) -> Floats:
    logits: Floats = np.log(sizes / np.sqrt(variances)) - (values - means) ** 2 / (2 * variances)
    return logits


def fewest_cameras(total: int) -> int:
    """The smallest group that counts as a regime rather than as strays."""
    return max(3, round(0.02 * total))


def distance_modes(log_distances: Floats, among: int | None = None) -> Ints:
    """Groups that a valley separates and whose distances differ enough to matter.

    `among` is the size of the whole capture, where these cameras are already one regime of it.
    """
    fewest = fewest_cameras(among or len(log_distances))
    cuts = _valleys(np.sort(log_distances), fewest, first=among is None)
    return np.searchsorted(cuts, log_distances)


def _valleys(ordered: Floats, fewest: int, first: bool) -> list[float]:
    for cut in _dips(ordered, fewest):
        low, high = ordered[ordered <= cut], ordered[ordered > cut]
        if min(len(low), len(high)) >= fewest and _distinct(low, high, first):
            return [*_valleys(low, fewest, False), cut, *_valleys(high, fewest, False)]
    return []


def _distinct(low: Floats, high: Floats, first: bool) -> bool:
    step = np.median(high) - np.median(low)
    few = min(low, high, key=len)
    if len(few) < 7 and np.ptp(few) > 0.1 * len(few) * step:
        return False  # strays, which agree on no distance
    # The halves of one normal or uniform group are 1.1 or 1.35 summed spreads apart.
    if step < max(np.log(MIN_DISTANCE_RATIO), 1.8 * (spread(low) + spread(high))):
        return False
    return first or np.quantile(high, 0.25) - np.quantile(low, 0.75) >= np.log(_MIN_FURTHER_RATIO)


def _dips(ordered: Floats, fewest: int) -> list[float]:
    """Where values are much sparser than somewhere on each side, the clearest first."""
    grid = np.linspace(ordered[0], ordered[-1], 512)
    found = []
    for reach in (0.1, 0.2, 0.4, 0.8):
        counts = np.searchsorted(ordered, grid + reach) - np.searchsorted(ordered, grid - reach)
        peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
        clarity = np.sqrt(peaks) - np.sqrt(counts)  # Poisson noise is 0.5 on this scale
        dips = np.flatnonzero((counts <= 0.3 * peaks) & (clarity >= 1.7) & (peaks >= 0.7 * fewest))
        for run in np.split(dips, np.flatnonzero(np.diff(dips) > 1) + 1) if len(dips) else []:
            floor = run[clarity[run] == clarity[run].max()]
            found.append((float(clarity[run].max()), float(grid[floor[len(floor) // 2]])))
    return [cut for _, cut in sorted(found, reverse=True)]
