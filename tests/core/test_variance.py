import pickle
import statistics

import pytest
import torch

from gradsurgery import VarianceEstimator


def estimate(between, samples, size=200, seed=0, scale=1.0):
    """Two groups with variances 0.5 and 1.5, whose means are 2·√between apart."""
    generator, estimator = torch.Generator().manual_seed(seed), VarianceEstimator()
    for name, sign, variance in (("near", 1, 0.5), ("far", -1, 1.5)):
        for _ in range(samples):
            noise = torch.randn(size, generator=generator) * variance**0.5
            gradient = (3 + sign * between**0.5 + noise) * scale / size**0.5
            estimator.add(name, gradient.split(size // 2))
    return estimator


@pytest.mark.parametrize("scale", [1.0, 1e-20])
@pytest.mark.parametrize("size", [200, 100_000])
def test_known_variances_are_recovered(size, scale):
    split = estimate(0.5, 40, size, scale=scale).result()
    found = [split.within, split.between, split.one_view, split.random_pair, split.balanced_pair]
    assert [each / scale**2 for each in found] == pytest.approx([1, 0.5, 1.5, 0.75, 0.5], rel=0.06)
    assert split.within_by_group["far"] / scale**2 == pytest.approx(1.5, rel=0.06)
    assert split.between_share_interval[0] < 1 / 3 < split.between_share_interval[1]
    assert split.verdict.startswith("Pairing and surgery may matter")


def test_few_samples_do_not_fake_a_difference():
    splits = [estimate(0.0, 4, seed=seed).result() for seed in range(10)]
    # Uncorrected, the share would be about an eighth.
    assert statistics.mean(split.between_share for split in splits) < 0.02
    assert all(split.verdict.startswith("Accumulation is enough") for split in splits)


def test_the_interval_covers_the_truth_without_being_loose():
    intervals = [estimate(0.25, 12, 20, seed).result().between_share_interval for seed in range(60)]
    assert sum(low < 0.2 < high for low, high in intervals) >= 54
    assert statistics.mean(high - low for low, high in intervals) < 0.25


def test_a_whole_population_gives_the_exact_variance_of_pairs(device):
    generator = torch.Generator().manual_seed(0)
    near, far = torch.randn(3, 5, generator=generator) + 1, torch.randn(7, 5, generator=generator)
    estimator = VarianceEstimator(sizes={"near": 3, "far": 7})
    for name, views in (("near", near), ("far", far)):
        for view in views:
            estimator.add(name, view.to(device))

    def variance_of_pairs(first, second):
        return ((first[:, None] + second) / 2).flatten(0, 1).var(0, correction=0).sum().item()

    split, everything = estimator.result(), torch.cat([near, far])
    assert split.random_pair == pytest.approx(variance_of_pairs(everything, everything))
    assert split.balanced_pair == pytest.approx(variance_of_pairs(near, far))
    assert split.between_share_interval == (split.between_share, split.between_share)


def test_none_and_sparse_count_as_their_dense_forms():
    samples = torch.randn(8, 2, 3, generator=torch.manual_seed(0))
    samples[::3, 1] = 0
    dense, mixed = VarianceEstimator(), VarianceEstimator()
    for index, (first, second) in enumerate(samples):
        dense.add(index % 2, [first, second])
        mixed.add(index % 2, [first.to_sparse(), second if second.any() else None])
    assert mixed.result().one_view == pytest.approx(dense.result().one_view)


def test_memory_does_not_grow_with_the_samples():
    few, many = (len(pickle.dumps(estimate(1, samples))) for samples in (3, 100))
    assert many - few < 100


def test_bad_samples_are_refused_and_leave_no_trace():
    estimator = estimate(1, 3)
    before = estimator.result()
    with pytest.raises(ValueError, match="sizes changed"):
        estimator.add("near", [torch.ones(100), torch.ones(101)])
    with pytest.raises(ValueError, match="not finite"):
        estimator.add("near", [torch.ones(100), torch.full((100,), torch.nan)])
    assert estimator.result() == before
    estimator.add("new", [torch.ones(100), None])
    with pytest.raises(ValueError, match="at least two samples"):
        estimator.result()


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_gradients_never_become_float64_which_apple_gpus_lack(scale):
    class WithoutFloat64(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            if function is torch.Tensor.cpu:
                return result.as_subclass(torch.Tensor)
            assert not isinstance(result, cls) or result.dtype != torch.float64
            return result

    estimator = VarianceEstimator()
    for group, value in [("near", 1), ("near", 3), ("far", 7), ("far", 9)]:
        estimator.add(group, torch.full((5,), value * float(scale)).as_subclass(WithoutFloat64))
    split = estimator.result()
    assert (split.within / scale**2, split.between / scale**2) == pytest.approx((10, 42.5))
