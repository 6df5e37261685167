import pytest
import torch

from gradsurgery import ReconciledOptimizer
from gradsurgery_integrations.splatting import late_decay, scale_to_batch, short_run_boost


def adam():
    return torch.optim.Adam([torch.zeros(1, requires_grad=True)], lr=0.1, eps=1e-8)


@pytest.mark.parametrize(
    "wrap", [lambda o: o, lambda o: [o], lambda o: {"a": o}, ReconciledOptimizer]
)
def test_scaling_follows_grendel(wrap):
    optimizer = adam()
    scale_to_batch(wrap(optimizer), 4)
    group = optimizer.param_groups[0]
    assert (group["lr"], group["eps"], *group["betas"]) == pytest.approx(
        (0.2, 5e-9, 0.9**4, 0.999**4)
    )


def test_each_part_can_be_left_alone():
    optimizer = adam()
    scale_to_batch(optimizer, 4, lr=False, eps=False, betas=False)
    assert optimizer.state_dict() == adam().state_dict()


def test_a_refusal_changes_nothing():
    optimizer = adam()
    with pytest.raises(ValueError, match="Adam-like"):
        scale_to_batch([optimizer, torch.optim.SGD([torch.zeros(1)], lr=1)], 2)
    with pytest.raises(ValueError, match="at least 1"):
        scale_to_batch(optimizer, 0)
    assert optimizer.state_dict() == adam().state_dict()


def test_late_decay_holds_then_falls_to_its_final_value():
    factors = [late_decay(progress, final=0.01, start=0.5) for progress in (0, 0.5, 0.75, 1, 2)]
    assert factors == pytest.approx([1, 1, 0.1, 0.01, 0.01])
    with pytest.raises(ValueError, match="final"):
        late_decay(0.5, final=0)


@pytest.mark.parametrize(("steps", "views"), [(30_000, 5000), (60_000, 200), (4000, 20)])
def test_a_full_run_is_not_boosted(steps, views):
    for name in ("means", "scales", "sh0", "color_mlp"):
        for step in (0, steps):
            assert short_run_boost(name, step, steps=steps, views=views) == 1


@pytest.mark.parametrize(("steps", "views"), [(1875, 1000), (250, 20), (1, 1000)])
def test_a_sixteenth_of_a_run_gets_the_largest_boost(steps, views):
    def factors(names, step=0):
        return [short_run_boost(name, step, steps=steps, views=views) for name in names.split()]

    assert factors("means scales quats opacities sh0 shN") == [2, 8, 8, 2, 4, 4**1.25]
    assert factors("xyz scaling rotation opacity f_dc f_rest") == [2, 8, 8, 2, 4, 4**1.25]
    assert (
        factors("means xyz scales", steps) == factors("means xyz scales", 9 * steps) == [16, 16, 8]
    )


def test_the_boost_is_the_root_of_the_shortfall():
    assert short_run_boost("sh0", 0, steps=7500, views=300) == 2
    assert short_run_boost("sh0", 0, steps=1000, views=30) == 3
    with pytest.raises(ValueError, match="at least 1"):
        short_run_boost("sh0", 0, steps=0, views=300)
