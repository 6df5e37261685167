import pytest
import torch

from tests.frameworks.accelerate_loop import accelerate_epoch
from tests.frameworks.plain import RULES, assert_same, plain_loop


@pytest.mark.parametrize("accumulate", [1, 3, 4])  # four leaves a short last step
@pytest.mark.parametrize("rule", RULES)
def test_it_equals_a_plain_loop(make_accelerator, rule, accumulate):
    accelerator = make_accelerator(gradient_accumulation_steps=accumulate)
    assert_same(accelerate_epoch(accelerator, rule), plain_loop(rule, accumulate=accumulate))


def test_bfloat16(make_accelerator):
    accelerator = make_accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
    expected = plain_loop("pcgrad", accumulate=2, dtype=torch.bfloat16)
    assert_same(accelerate_epoch(accelerator, "pcgrad"), expected)


@pytest.mark.parametrize("rule", ["gradvac", "nash_mtl"])
def test_a_scaler_skips_overflows_and_clipping_sees_the_reconciled_gradient(make_accelerator, rule):
    accelerator = make_accelerator(gradient_accumulation_steps=2)
    # accelerate makes its scaler on GPUs only. This one overflows once, then scales by four.
    scalers = [torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-125) for _ in range(2)]
    accelerator.scaler, accelerator.native_amp = scalers[0], True
    accelerator.state._mixed_precision = "fp16"
    net = accelerate_epoch(accelerator, rule, clip=1.0)
    assert accelerator.scaler.get_scale() == 4
    expected = plain_loop(rule, accumulate=2, dtype=torch.float16, scaler=scalers[1], clip=1.0)
    assert_same(net, expected)


@pytest.mark.parametrize("rule", ["pcgrad", "gradvac"])
@pytest.mark.usefixtures("any_inner_optimizers")
def test_it_resumes_exactly(make_accelerator, rule, tmp_path):
    accelerate_epoch(make_accelerator(gradient_accumulation_steps=2), rule, save=tmp_path)
    net = accelerate_epoch(make_accelerator(gradient_accumulation_steps=2), rule, load=tmp_path)
    assert_same(net, plain_loop(rule, epochs=2, accumulate=2))
