"""Inputs on which other libraries go silently wrong."""

import copy

import mpmath
import pytest
import torch

from gradsurgery import available_rules, make_rule
from gradsurgery._kernels import kernels_for
from gradsurgery.testing import sample_gradients
from tests.core.helpers import reconciled

PAIR = torch.tensor([[1.0, 0.0], [-1.0, 1.0]], dtype=torch.float64)
every_rule = pytest.mark.parametrize("name", available_rules())
DEGREES = {"nash_mtl": 0, "fairgrad": -1 / 3}


def relative_error(found, expected):
    return float((found.double().cpu() - expected).norm() / expected.norm())


def test_the_worked_example():
    assert reconciled(PAIR, "symmetric").tolist() == [0.5, 1.5]
    assert reconciled(PAIR, "mgda").tolist() == pytest.approx([0.2, 0.4])


@every_rule
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float32, 0.005),
        (torch.float32, 1e-20),
        (torch.float32, 1e18),
        (torch.float64, 1e-100),
        (torch.float64, 1e100),
        (torch.float16, 1e-4),
        (torch.float16, 300),
        (torch.bfloat16, 1e-20),
    ],
    ids=str,
)
def test_any_scale_gives_the_scaled_answer(name, dtype, scale):
    gradients = (PAIR * scale).to(dtype)
    result = reconciled(gradients, name, "global")
    expected = reconciled(PAIR, name, "global") * float(gradients[0, 0]) ** DEGREES.get(name, 1)
    assert result.dtype == dtype
    subnormal_step = 2**-24 / float(expected.norm()) if dtype == torch.float16 else 0
    assert relative_error(result, expected) <= max(torch.finfo(dtype).eps, subnormal_step, 1e-12)


@every_rule
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [2, 5])
def test_half_precision_gives_the_float64_answer_to_its_rounding(name, dtype, count, device):
    generator = torch.Generator().manual_seed(count)
    gradients = torch.randn(count, 3000, generator=generator).to(device, dtype)
    expected = reconciled(gradients.double(), name, "global").cpu()
    assert relative_error(reconciled(gradients, name, "global"), expected) <= torch.finfo(dtype).eps


def test_a_half_precision_mean_does_not_overflow():
    assert reconciled(torch.full((4, 1), 60_000.0, dtype=torch.float16), "mean").item() == 60_000


@pytest.mark.usefixtures("kernels")
def test_a_hundred_million_elements(device):
    period = (torch.rand(2, 10_000, generator=torch.manual_seed(0)) + 0.5) * torch.tensor(
        [[1], [-0.7]]
    )
    column = [row.to(device).repeat(10_000) for row in period]
    gram = kernels_for([column], column[:1]).gram()[0]
    assert relative_error(gram, period.double() @ period.double().T * 10_000) < 1e-12
    result = reconciled(column, "symmetric")
    for part in (result[:10_000], result[-10_000:]):
        assert relative_error(part, reconciled(period.double(), "symmetric")) < 1e-7


@every_rule
@pytest.mark.parametrize("angle", [1e-3, 1e-5, 1e-7, 0])
@pytest.mark.parametrize("count", [2, 3])
def test_nearly_opposite_gradients(name, angle, count):
    a, *noise = torch.randn(count, 1000, generator=torch.manual_seed(1))
    gradients = torch.stack([a, *(-1.3 * a + angle * each for each in noise)])
    rule = make_rule(name)
    result = reconciled(gradients, copy.deepcopy(rule), "global").double()
    assert result.isfinite().all()
    if rule.keeps("non_conflicting") or (count == 2 and rule.keeps("non_conflicting_pair")):
        gains = gradients.double() @ result / a.norm()
        assert gains.min() >= -1e-6 * max(a.norm(), result.norm())


def test_config_doubles_identical_gradients():
    for gradient in torch.randn(200, 30, generator=torch.manual_seed(2)):
        torch.testing.assert_close(reconciled([gradient, gradient], "config"), 2 * gradient)


@pytest.mark.parametrize("rows", [[[1, 0], [-2, 0]], [[1, 0], [-2, 0], [0, 1]]])
@pytest.mark.parametrize("name", ["imtl_g", "mgda", "nash_mtl", "fairgrad"])
def test_opposite_gradients_leave_no_common_direction(name, rows):
    assert reconciled(torch.tensor(rows).double(), name).norm() < 1e-14


@pytest.mark.parametrize("count", [2, 3, 6])
@pytest.mark.parametrize("spread", [1e8, 1e20])
def test_aligned_mtl_with_lengths_far_apart(count, spread):
    lengths = spread ** torch.linspace(0, 1, count).double().roll(1)
    gradients = sample_gradients(count, count) * lengths[:, None]
    with mpmath.workdps(120):
        matrix = mpmath.matrix(gradients.tolist())
        left, singular, right = mpmath.svd_r(matrix)
        expected = min(singular) * mpmath.ones(1, count) * left * right / count
    expected = torch.tensor([float(value) for value in expected], dtype=torch.float64)
    assert relative_error(reconciled(gradients, "aligned_mtl"), expected) < 1e-9


def test_for_two_groups_symmetric_is_pcgrad_and_twice_upgrad():
    for seed in range(20):
        gradients = sample_gradients(2, 2, 100, seed)
        torch.testing.assert_close(reconciled(gradients, "pcgrad"), reconciled(gradients))
        torch.testing.assert_close(2 * reconciled(gradients, "upgrad"), reconciled(gradients))


def test_too_many_groups_are_refused():
    assert reconciled(sample_gradients(256, 300), "mgda").isfinite().all()
    with pytest.raises(ValueError, match="at most 256 groups"):
        reconciled(torch.ones(257, 2), "mgda")
