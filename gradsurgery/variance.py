"""The split of sampled gradients' variance into its parts within and between groups."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

#: Below this share of the variance, perfect pairing saves less than a tenth of the renders.
_MATTERS_FROM = 0.1
_BLOCKS = 16
_SKETCH_SIZE = 32749  # A prime, so that no tensor's row length lines up with it.
# Student's t at 97.5%, by degrees of freedom.
_T_QUANTILES = (
    math.inf, 12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14,
    2.13,
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class VarianceSplit:
    """The variance within and between groups. Variances are summed over all coordinates."""

    #: The variance of a sample around its group's mean.
    within: float
    #: The variance of the groups' means.
    between: float
    #: `within` for each group.
    within_by_group: dict[Hashable, float]
    #: `between / (within + between)`.
    between_share: float
    #: A 95% interval for that, which needs three samples of every group.
    between_share_interval: tuple[float, float]
    #: The predicted variance of the mean of two samples from different groups.
    balanced_pair: float

    @property
    def one_view(self) -> float:
        """The predicted variance of one sample."""
        return self.within + self.between

    @property
    def random_pair(self) -> float:
        """The predicted variance of the mean of two samples drawn at random."""
        return self.one_view / 2

    @property
    def groups_matter(self) -> bool:
        """Whether a tenth of the variance or more lies between groups. The threshold is ours."""
        return self.between_share >= _MATTERS_FROM

    @property
    def verdict(self) -> str:
        """The finding and its interval, as a sentence."""
        low, high = self.between_share_interval
        advice = (
            "Pairing and surgery may matter" if self.groups_matter else "Accumulation is enough"
        )
        doubt = " More samples could change this." if low < _MATTERS_FROM <= high else ""
        return (
            f"{advice}: {self.between_share:.0%} of the gradient variance lies between the groups "
            f"(95% interval {low:.0%} to {high:.0%}).{doubt}"
        )


class VarianceEstimator:
    """Estimates from gradients sampled at fixed parameters whether the groups really differ.

    Pairing one sample from each group removes only the variance between the groups' means. If that
    is a small share, two samples help by averaging, however they are paired.

    It keeps one running mean per group and about 4 MB, however many samples it is given. Sample
    means differ even where groups do not, and that bias is subtracted. The interval is a block
    jackknife on a 32,749-value random-sign sketch of each sample.

    Args:
        sizes: How many items each group has, if samples are drawn from them without repeats.
            Groups then count in proportion to their size; otherwise equally.

    >>> estimator = VarianceEstimator()
    >>> for group, value in [("near", 1.0), ("near", 3.0), ("far", 7.0), ("far", 9.0)]:
    ...     estimator.add(group, torch.tensor([value]))
    >>> estimator.result().within, estimator.result().between
    (2.0, 8.5)
    """

    def __init__(self, sizes: Mapping[Hashable, int] | None = None) -> None:
        self._sizes = None if sizes is None else dict(sizes)
        self._groups: dict[Hashable, _RunningMoments] = {}
        self._signs: dict[int, Tensor] = {}
        self._length: int | None = None

    def add(self, group: Hashable, gradient: Tensor | Iterable[Tensor | None]) -> None:
        """Take in one sample's gradient, as a tensor or a list of them in which None is zero."""
        tensors = [gradient] if isinstance(gradient, Tensor) else list(gradient)
        sample = {i: _real_vector(tensor) for i, tensor in enumerate(tensors) if tensor is not None}
        resized = any(
            i in self._signs and len(self._signs[i]) != len(each) for i, each in sample.items()
        )
        if resized or self._length not in (None, len(tensors)):
            raise ValueError("The gradients' sizes changed. Sample at fixed parameters.")
        seen = self._groups[group].count if group in self._groups else 0
        if self._sizes is not None and seen >= self._sizes.get(group, 0):
            raise ValueError(f"More samples of {group!r} than sizes={self._sizes} allows for.")
        sketch = self._sketch(sample)
        if not sketch.isfinite().all():
            raise ValueError(f"A gradient of the group {group!r} is not finite.")
        self._length = len(tensors)
        if group not in self._groups:
            self._groups[group] = _RunningMoments()
        self._groups[group].add(sample, sketch)

    def _sketch(self, sample: Mapping[int, Tensor]) -> Tensor:
        """Fold the gradient, with random signs, into a short vector of like geometry."""
        sketch = torch.zeros(_SKETCH_SIZE, dtype=torch.float64, device="cpu")
        for index, values in sample.items():
            if index not in self._signs:
                generator = torch.Generator().manual_seed(index)
                bits = torch.randint(
                    2, values.shape, generator=generator, dtype=torch.int8, device="cpu"
                )
                self._signs[index] = (2 * bits - 1).to(values.device)
            padded = torch.nn.functional.pad(
                values * self._signs[index], (0, -len(values) % _SKETCH_SIZE)
            )
            sketch += padded.view(-1, _SKETCH_SIZE).sum(0).cpu().roll(index * 7919)
        return sketch

    def result(self) -> VarianceSplit:
        """The split, from at least two samples of every group."""
        counts = {name: group.count for name, group in self._groups.items()}
        complete = [
            name for name, count in counts.items() if self._sizes and count == self._sizes[name]
        ]
        if not counts or any(count < 2 and name not in complete for name, count in counts.items()):
            raise ValueError(f"Expected at least two samples of every group, found {counts}.")
        groups = list(self._groups.values())
        variances = [group.squares / max(group.count - 1, 1) for group in groups]
        spread = sum(
            self._spread([group.means.get(index) for group in groups]) for index in self._signs
        )
        within, between = self._split(spread, variances, list(counts.values()))
        share = _share(within, between)
        margin = self._margin()
        by_group = dict(zip(counts, self._population_variances(variances)))
        return VarianceSplit(
            within=within,
            between=max(between, 0.0),
            within_by_group=by_group,
            between_share=max(share, 0.0),
            between_share_interval=(
                min(max(share - margin, 0.0), 1.0),
                min(max(share, 0.0) + margin, 1.0),
            ),
            balanced_pair=sum(by_group.values()) / len(by_group) / 2,
        )

    def _populations(self) -> list[float]:
        return [math.inf if self._sizes is None else self._sizes[name] for name in self._groups]

    def _proportions(self) -> list[float]:
        sizes = [1.0] * len(self._groups) if self._sizes is None else self._populations()
        return [size / sum(sizes) for size in sizes]

    def _population_variances(self, variances: Sequence[float]) -> list[float]:
        return [each * (1 - 1 / size) for each, size in zip(variances, self._populations())]

    def _spread(self, means: Sequence[Tensor | None]) -> float:
        """The weighted variance of the groups' means."""
        weighted = list(zip(self._proportions(), means))
        centre = sum(share * mean for share, mean in weighted if mean is not None)
        if not isinstance(centre, Tensor):
            return 0.0
        return sum(
            share * _squared_norm(centre if mean is None else mean - centre)
            for share, mean in weighted
        )

    def _split(
        self, spread: float, variances: Sequence[float], counts: Sequence[int]
    ) -> tuple[float, float]:
        """Sample means differ even where the groups do not; that much is taken off the spread."""
        shares = self._proportions()
        noise = sum(
            share * (1 - share) * variance * (1 / count - 1 / size)
            for share, variance, count, size in zip(shares, variances, counts, self._populations())
        )
        within = sum(
            share * each for share, each in zip(shares, self._population_variances(variances))
        )
        return within, spread - noise

    def _margin(self) -> float:
        """Half the interval's width, from a jackknife over the blocks of one group at a time."""
        groups = list(self._groups.values())
        sampled = [
            (i, size) for i, size in enumerate(self._populations()) if groups[i].count < size
        ]
        if any(groups[i].count < 3 for i, _ in sampled):
            return math.inf
        whole = [group.sketch_without(None) for group in groups]
        squared_margin = 0.0
        for position, size in sampled:
            group, shares = groups[position], []
            blocks = min(group.count, _BLOCKS)
            for block in range(blocks):
                parts = [*whole[:position], group.sketch_without(block), *whole[position + 1 :]]
                means, variances, counts = zip(*parts)
                shares.append(_share(*self._split(self._spread(means), variances, counts)))
            variance = statistics.pvariance(shares) * (blocks - 1) * (1 - group.count / size)
            squared_margin += variance * _T_QUANTILES[blocks - 1] ** 2
        return math.sqrt(squared_margin)


class _RunningMoments:
    """Welford's running mean, and sums over interleaved blocks of a sketch for the jackknife."""

    def __init__(self) -> None:
        self.count, self.squares = 0, 0.0
        self.means: dict[int, Tensor] = {}
        self.block_sums = torch.zeros(_BLOCKS, _SKETCH_SIZE, dtype=torch.float64, device="cpu")
        self.block_squares = torch.zeros(_BLOCKS, dtype=torch.float64, device="cpu")

    def add(self, sample: Mapping[int, Tensor], sketch: Tensor) -> None:
        self.block_sums[self.count % _BLOCKS] += sketch
        self.block_squares[self.count % _BLOCKS] += sketch.square().sum()
        self.count += 1
        for index in sorted(sample.keys() | self.means.keys()):
            if index not in self.means:
                self.means[index] = torch.zeros_like(sample[index])
            mean = self.means[index]
            change = sample[index] - mean if index in sample else -mean
            self.squares += _squared_norm(change) * (1 - 1 / self.count)
            mean.add_(change, alpha=1 / self.count)

    def sketch_without(self, block: int | None) -> tuple[Tensor, float, int]:
        """The sketches' mean, variance and number, with one block left out."""
        total, squares, count = self.block_sums.sum(0), float(self.block_squares.sum()), self.count
        if block is not None:
            total, squares = (
                total - self.block_sums[block],
                squares - float(self.block_squares[block]),
            )
            count -= len(range(block, self.count, _BLOCKS))
        mean = total / count
        return mean, (squares - count * _squared_norm(mean)) / max(count - 1, 1), count


def _squared_norm(vector: Tensor) -> float:
    """In the vector's own dtype, since Apple GPUs have no float64, yet safe from its range."""
    largest = float(vector.abs().max()) if len(vector) else 0.0
    if not largest:
        return 0.0
    return largest**2 * sum(float((part / largest).square().sum()) for part in vector.split(2**20))


def _share(within: float, between: float) -> float:
    total = within + max(between, 0.0)
    return between / total if total > 0 else 0.0


def _real_vector(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.reshape(-1).to(torch.promote_types(tensor.dtype, torch.float32))
