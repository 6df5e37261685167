import pytest
import torch

from gradsurgery import ReconciledOptimizer
from gradsurgery_integrations.splatting import late_decay, scale_to_batch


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
