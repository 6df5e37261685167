import pytest
import torch

lightning = pytest.importorskip("lightning")

from lightning.fabric.plugins import MixedPrecision as FabricPrecision  # noqa: E402
from lightning.pytorch.plugins import MixedPrecision  # noqa: E402

from tests.frameworks.lightning_loops import Module, fabric_epoch, make_trainer  # noqa: E402
from tests.frameworks.plain import (  # noqa: E402
    BATCHES,
    RULES,
    assert_same,
    make_loader,
    make_scaler,
    movement,
    plain_loop,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def fit(module, checkpoint=None, **options):
    trainer = make_trainer(**options)
    trainer.fit(module, make_loader(), ckpt_path=checkpoint, weights_only=True)
    return trainer


def make_fabric(**options):
    return lightning.Fabric(accelerator="cpu", devices=1, **options)


@pytest.mark.parametrize("rule", RULES)
def test_the_problem_tells_the_rule_from_a_sum_and_from_one_step_per_batch(rule):
    ours = movement(plain_loop(rule))
    for other in (plain_loop("sum"), plain_loop(rule, accumulate=2)):
        assert (ours - movement(other)).norm() > 0.01 * ours.norm()


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("rule", RULES)
def test_trainer_equals_a_plain_loop(rule, accumulate):
    module = Module(rule, accumulate)
    trainer = fit(module)
    assert trainer.global_step == BATCHES // accumulate
    assert_same(module.net, plain_loop(rule, accumulate=accumulate))


def test_trainer_in_bfloat16():
    module = Module("pcgrad")
    fit(module, precision="bf16-mixed")
    assert_same(module.net, plain_loop("pcgrad", dtype=torch.bfloat16))


@pytest.mark.parametrize("rule", ["symmetric", "nash_mtl"])
def test_trainer_in_float16_with_a_scaler(rule):
    module = Module(rule)
    fit(module, plugins=MixedPrecision("16-mixed", "cpu", make_scaler()))
    assert_same(module.net, plain_loop(rule, dtype=torch.float16, scaler=make_scaler()))


@pytest.mark.parametrize("rule", ["pcgrad", "gradvac"])
@pytest.mark.usefixtures("any_inner_optimizers")
def test_trainer_resumes_exactly(rule, tmp_path):
    fit(Module(rule)).save_checkpoint(tmp_path / "first.ckpt")
    module = Module(rule)
    fit(module, tmp_path / "first.ckpt", epochs=2)
    assert_same(module.net, plain_loop(rule, epochs=2))


def test_a_rule_assigned_through_the_trainers_proxy_takes_effect():
    class Switching(Module):
        def on_train_start(self):
            self.optimizers().rule = "mgda"

    module = Switching("sum")
    assert fit(module).optimizers[0].rule.name == "mgda"
    assert_same(module.net, plain_loop("mgda"))


def test_automatic_optimization_can_run_the_round_in_its_backward_hook():
    class Automatic(Module):
        def __init__(self):
            super().__init__("pcgrad")
            self.automatic_optimization = True

        def configure_optimizers(self):
            optimizers, (schedule,) = super().configure_optimizers()
            return optimizers, [{"scheduler": schedule, "interval": "step"}]

        def training_step(self, batch):
            self.losses = self.net(*batch)
            return sum(self.losses.values())

        def backward(self, loss):
            self.optimizers().backward(self.losses)

    module = Automatic()
    fit(module, gradient_clip_val=1.0)
    assert_same(module.net, plain_loop("pcgrad", clip=1.0))


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("rule", RULES)
def test_fabric_equals_a_plain_loop(rule, accumulate):
    net = fabric_epoch(make_fabric(), rule, accumulate=accumulate)
    assert_same(net, plain_loop(rule, accumulate=accumulate))


def test_fabric_in_bfloat16():
    net = fabric_epoch(make_fabric(precision="bf16-mixed"), "pcgrad")
    assert_same(net, plain_loop("pcgrad", dtype=torch.bfloat16))


@pytest.mark.parametrize("rule", ["symmetric", "nash_mtl"])
def test_fabric_in_float16_with_a_scaler_and_clipping(rule):
    fabric = make_fabric(plugins=FabricPrecision("16-mixed", "cpu", make_scaler()))
    expected = plain_loop(rule, dtype=torch.float16, scaler=make_scaler(), clip=1.0)
    assert_same(fabric_epoch(fabric, rule, clip=1.0), expected)


@pytest.mark.parametrize("rule", ["pcgrad", "gradvac"])
@pytest.mark.usefixtures("any_inner_optimizers")
def test_fabric_resumes_exactly(rule, tmp_path):
    fabric_epoch(make_fabric(), rule, save=tmp_path / "first.ckpt")
    net = fabric_epoch(make_fabric(), rule, load=tmp_path / "first.ckpt")
    assert_same(net, plain_loop(rule, epochs=2))


def test_a_rule_that_needs_the_scaler_and_lacks_it_is_refused():
    class Forgetful(Module):
        def on_train_start(self):
            self.optimizers().scaler = None

    with pytest.raises(RuntimeError, match="scaler="):
        fit(Forgetful("nash_mtl"), plugins=MixedPrecision("16-mixed", "cpu", make_scaler()))
