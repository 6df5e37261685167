"""The Trainer, in micro-batches, ends with the weights of a plain loop over whole batches."""

import pytest
import torch
from torch import nn

pytest.importorskip("transformers")

from accelerate import DistributedType
from transformers import Trainer

from gradsurgery import ReconciledOptimizer
from gradsurgery_integrations.huggingface import ReconciledTrainer, TaskLosses
from tests.frameworks.ranks import run_two_ranks
from tests.integrations.huggingface import tiny_lm
from tests.integrations.huggingface.tiny_lm import (
    TwoLosses,
    arguments,
    assert_same,
    make_data,
    make_model,
    make_trainer,
    plain_loop,
)
from tests.integrations.huggingface.two_processes import CASES

pytestmark = pytest.mark.usefixtures("make_accelerator")
UPGRAD = {"rule": "upgrad"}


def trained(*args, **kwargs):
    trainer = make_trainer(*args, **kwargs)
    trainer.train()
    return trainer


def scale_losses(trainer):
    """What accelerate does for float16 on a GPU."""
    trainer.accelerator.native_amp = True
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64.0)


def assert_logged(logs, history):
    steps = [log for log in logs if "loss" in log]
    for log, losses in zip(steps, history, strict=True):
        assert {name: log[f"loss_{name}"] for name in losses} == pytest.approx(losses, rel=1e-4)
        assert log["loss"] == pytest.approx(sum(losses.values()), rel=1e-4)


@pytest.mark.parametrize(
    ("surgery", "options"),
    [
        ({"rule": "sum"}, {}),
        (UPGRAD, {}),
        (UPGRAD, {"max_grad_norm": 0.5}),
        ({"rule": "cagrad", "scope": "tensor", "c": 0.3}, {}),
        ({"rule": "famo"}, {}),
        ({"rule": "uncertainty"}, {}),
        ({"rule": "config", "refresh_every": 3}, {}),
        ({"rule": "imtl_g"}, {"at_features": True}),
        ({"rule": "imtl_g"}, {"lora": True}),
        ({"rule": "imtl_g"}, {"lora": True, "at_features": True}),
    ],
    ids=str,
)
def test_equals_a_plain_loop_and_logs_each_loss(tmp_path, surgery, options):
    if options.get("lora"):
        pytest.importorskip("peft")
    trainer = trained(tmp_path, surgery, logging_steps=1, **options)
    model, history = plain_loop(surgery, **options)
    assert_same(trainer.model, model)
    assert_logged(trainer.state.log_history, history)


def test_the_rule_matters_to_these_tests():
    with pytest.raises(AssertionError, match="not close"):
        assert_same(plain_loop(UPGRAD)[0], plain_loop({"rule": "mean"})[0], tolerance=1e-3)


@pytest.mark.parametrize("at_features", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_lora(tmp_path, reentrant, at_features):
    pytest.importorskip("peft")
    options = {"lora": True, "at_features": at_features}
    trainer = make_trainer(tmp_path, UPGRAD, **options)
    trainer.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    trainer.train()
    assert_same(trainer.model, plain_loop(UPGRAD, **options)[0])


@pytest.mark.parametrize("rule", ["nash_mtl", "famo"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(tmp_path, precision, rule):
    """In whole batches, where the loop rounds as the Trainer does."""
    whole = {"per_device_train_batch_size": tiny_lm.STEP, "gradient_accumulation_steps": 1}
    trainer = make_trainer(tmp_path, {"rule": rule}, **whole, **{precision: True})
    if precision == "fp16":
        scale_losses(trainer)
    trainer.train()
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, enabled=precision == "fp16")
    assert_same(trainer.model, plain_loop({"rule": rule, "scaler": scaler}, dtype=dtype)[0])


@pytest.mark.parametrize("rule", ["nash_mtl", "uncertainty"])
def test_float16_with_accumulation_and_clipping_is_near_float32(tmp_path, rule):
    trainer = make_trainer(tmp_path, {"rule": rule}, fp16=True, max_grad_norm=0.5)
    scale_losses(trainer)
    trainer.train()
    assert_same(trainer.model, plain_loop({"rule": rule}, max_grad_norm=0.5)[0], 2e-3)


@pytest.mark.parametrize(
    "surgery", [{"rule": "famo", "lr": 0.5}, {"rule": "config", "refresh_every": 3}], ids=str
)
def test_resume_restores_the_rule(tmp_path, surgery):
    options = {"optim": "adamw_torch_fused", "learning_rate": 0.01}
    whole = trained(tmp_path, surgery, save_strategy="steps", save_steps=1, **options)
    for step in (1, 2):
        resumed = make_trainer(tmp_path, surgery, **options)
        resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
        assert_same(resumed.model, whole.model, tolerance=0)
        assert resumed.surgery.rule.state == whole.surgery.rule.state


def test_evaluation_between_steps_reports_each_loss_and_disturbs_nothing(tmp_path):
    trainer = make_trainer(
        tmp_path, {"rule": "famo"}, logging_steps=2, per_device_eval_batch_size=8
    )
    trainer.eval_dataset = {"held": make_data()}
    trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 1
    trainer.train()
    model, history = plain_loop({"rule": "famo"})
    assert_same(trainer.model, model)
    logs = trainer.state.log_history
    pairs = [{n: (a[n] + b[n]) / 2 for n in a} for a, b in (history[:2], history[2:])]
    assert_logged(logs, pairs)
    last, whole = logs[-2], tiny_lm.forward(model, tiny_lm.collate(make_data()))
    parity, text = last["eval_held_loss_parity"], last["eval_held_loss_text"]
    assert parity == pytest.approx(whole.losses["parity"].item(), rel=1e-4)
    assert last["eval_held_loss"] == pytest.approx(parity + text)
    prediction = trainer.predict(make_data())
    assert prediction.metrics["test_loss_parity"] == pytest.approx(parity)
    assert prediction.predictions == pytest.approx(whole.outputs["logits"].detach(), abs=1e-4)


def test_two_ranks_equal_one_process(tmp_path):
    first, second = run_two_ranks("tests.integrations.huggingface.two_processes", tmp_path)
    for name, (surgery, options) in CASES.items():
        (weights, logs), (model, history) = first[name], plain_loop(surgery, **options)
        torch.testing.assert_close(weights, second[name][0], rtol=0, atol=0)
        torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=1e-5)
        assert_logged(logs, history)
        parity, text = logs[-1]["eval_loss_parity"], logs[-1]["eval_loss_text"]
        assert logs[-1]["eval_loss"] == pytest.approx(parity + text)


class OwnLosses(nn.Module):
    """Returns its losses and features. Samples with a negative `b` have no second label."""

    def __init__(self, in_float32=True):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.heads, self.in_float32 = nn.Linear(2, 4), nn.Linear(4, 2), in_float32

    def forward(self, x, b):
        features = self.trunk(x).float() if self.in_float32 else self.trunk(x)
        first, second = self.heads(features).float().unbind(1)
        errors = (second - b).square() * (b >= 0)
        losses = {"a": (first - 1).square().mean(), "b": errors.mean() if b.max() >= 0 else 0.0}
        return {"losses": losses, "features": features}


def own_data():
    points = torch.randn(12, 2, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "b": float(number - 4)} for number, x in enumerate(points)]


def test_a_model_with_its_own_losses_an_optimizer_and_a_second_run(tmp_path):
    model, expected, data = OwnLosses(), OwnLosses(), own_data()
    optimizers = torch.optim.SGD(model.parameters(), 0.01), None
    trainer = ReconciledTrainer(
        model, arguments(tmp_path), train_dataset=data, optimizers=optimizers, rule="imtl_g"
    )
    trainer.train()
    trainer.train()
    opt = ReconciledOptimizer(torch.optim.SGD(expected.parameters(), 0.01), "imtl_g")
    for _ in range(2 * tiny_lm.EPOCHS):
        opt.backward(**expected(**tiny_lm.collate(data)))
        opt.step()
        opt.zero_grad()
    assert_same(model, expected)
    loss = expected(**tiny_lm.collate(data))["losses"]["b"].item()
    assert trainer.evaluate(data)["eval_loss_b"] == pytest.approx(loss)


def test_features_that_accelerate_has_copied_are_refused(tmp_path):
    def train(model):
        args = arguments(tmp_path, bf16=True)
        return ReconciledTrainer(model, args, train_dataset=own_data(), rule="upgrad").train()

    assert train(OwnLosses()).global_step == tiny_lm.EPOCHS
    with pytest.raises(ValueError, match="float32 copy"):
        train(OwnLosses(in_float32=False))


@pytest.mark.parametrize("by_function", [False, True])
def test_the_base_loss_alone_is_the_stock_trainer(tmp_path, by_function):
    class Alone(ReconciledTrainer):
        def compute_losses(self, model, inputs, num_items_in_batch):
            return {"text": self.base_loss(model, inputs, return_outputs=True)[0]}

    def function(outputs, labels, num_items_in_batch):
        return outputs.logits.square().sum() / num_items_in_batch / 100

    given = {"train_dataset": make_data(), "compute_loss_func": function if by_function else None}
    stock = Trainer(make_model(), arguments(tmp_path), **given)
    ours = Alone(make_model(), arguments(tmp_path), **given, rule="upgrad")
    assert ours.train().training_loss == pytest.approx(stock.train().training_loss)
    assert_same(ours.model, stock.model)
    with pytest.raises(ValueError, match=r"TaskLosses\(losses, outputs"):
        ours.predict(make_data())


@pytest.mark.parametrize(
    ("engine", "reason"), [("DEEPSPEED", "DeepSpeed takes"), ("FSDP", "mixes the groups")]
)
def test_engines_that_own_the_gradients_are_refused(tmp_path, monkeypatch, engine, reason):
    monkeypatch.setattr("accelerate.Accelerator.distributed_type", DistributedType(engine))
    with pytest.raises(ValueError, match=reason):
        make_trainer(tmp_path, UPGRAD)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'upgrad'"):
        make_trainer(tmp_path, {"rule": "upgard"})
    with pytest.raises(ValueError, match="steps during the backward pass"):
        make_trainer(tmp_path, UPGRAD, optim="galore_adamw_layerwise")
    with pytest.raises(ValueError, match="dict with 'losses'"):
        trained(tmp_path, UPGRAD, kind=ReconciledTrainer)
    with pytest.raises(TypeError, match="Override compute_losses instead"):
        type("Mine", (ReconciledTrainer,), {"compute_loss": lambda *_: 0})
    unwrapped = {"create_optimizer": Trainer.create_optimizer}
    with pytest.raises(RuntimeError, match="has not been wrapped"):
        trained(tmp_path, UPGRAD, kind=type("Mine", (TwoLosses,), unwrapped))
    for result, message in [
        (torch.ones(()), "a dict of losses"),
        (TaskLosses({"a": torch.ones(3)}), r"'a' to be a scalar, found \(3,\)"),
    ]:
        kind = type("Mine", (ReconciledTrainer,), {"compute_losses": lambda *_, r=result: r})
        with pytest.raises(TypeError, match=message):
            trained(tmp_path, UPGRAD, kind=kind)
