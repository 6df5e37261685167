"""`ReconciledTrainer`: a Trainer whose step is one round over several losses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from gradsurgery import ReconciledOptimizer, Rule, make_rule
from gradsurgery_integrations.huggingface.means import LossMeans
from gradsurgery_integrations.huggingface.refusals import check_features_are_not_casts, check_setup


@dataclass
class TaskLosses:
    """What `compute_losses` returns when the losses alone are not enough."""

    #: The losses by name.
    losses: Mapping[str, Tensor | float]
    #: The shared representation, as for `ReconciledOptimizer.backward`.
    features: Tensor | Sequence[Tensor] | Mapping[Any, Tensor] | None = None
    #: The model's outputs, which `predict` and `compute_metrics` need.
    outputs: Any = None


class ReconciledTrainer(Trainer):  # type: ignore[misc,unused-ignore]
    """A Trainer that reconciles several losses' gradients, once per optimizer step.

    Override `compute_losses`, or have the model return its `losses` and perhaps `features`. As a
    mixin it goes first: `class Mine(ReconciledTrainer, SFTTrainer)`.

    The logs gain `loss_NAME` and `eval_loss_NAME`, and `loss` is their plain sum. To keep columns
    that the model does not take, set `remove_unused_columns=False`. `ddp_find_unused_parameters`
    defaults to false, as rounds do not need it.

    DeepSpeed, FSDP, XLA, tensor and context parallelism, `DataParallel`, TRL's activation
    offloading, and optimizers that step during the backward pass are refused with the reason.

    Args:
        rule: As for `ReconciledOptimizer`, like `scope` and `refresh_every`.
        rule_options: The rule's options.
        args, kwargs: Those of the Trainer that it is mixed with.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.compute_loss is not ReconciledTrainer.compute_loss:
            raise TypeError(
                f"The rule would never run: {cls.__name__} replaces compute_loss. Override "
                "compute_losses instead, and list ReconciledTrainer first among the bases."
            )

    def __init__(
        self,
        *args: Any,
        rule: str | Rule,
        scope: str | None = None,
        refresh_every: int = 1,
        rule_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        options = dict(rule_options or {})
        make_rule(rule, **options)  # A typo fails now, not after the data has been prepared.
        self._surgery_options = dict(options, rule=rule, scope=scope, refresh_every=refresh_every)
        #: Inside a training step, what `compute_losses` has returned. None outside one.
        self._for_round: list[TaskLosses] | None = None
        self._items_in_step: Any = None
        super().__init__(*args, **kwargs)
        if isinstance(self.optimizer, ReconciledOptimizer):
            raise ValueError("ReconciledTrainer wraps the optimizer itself. Pass the inner one.")
        check_setup(self)
        self._train_means: LossMeans = LossMeans(finite_only=self.args.logging_nan_inf_filter)
        self._eval_means: LossMeans = LossMeans(finite_only=self.args.logging_nan_inf_filter)

    # For users

    def compute_losses(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Tensor | None
    ) -> Mapping[str, Tensor | float] | TaskLosses:
        """One micro-batch's losses, which the step averages over micro-batches and ranks.

        So each is a mean. For a mean over all of a step's tokens, divide a sum by
        `num_items_in_batch`: here, the count of labels in the step's average micro-batch, or None
        where the Trainer does not count them. A constant loss sits the micro-batch out.
        """
        if self.model_accepts_loss_kwargs and num_items_in_batch is not None:
            inputs = {**inputs, "num_items_in_batch": num_items_in_batch}
        outputs = model(**inputs)
        if not (isinstance(outputs, Mapping) and "losses" in outputs):
            raise ValueError(
                "Expected the model to return a dict with 'losses'. Otherwise, override "
                "compute_losses."
            )
        rest = {key: value for key, value in outputs.items() if key not in ("losses", "features")}
        return TaskLosses(outputs["losses"], outputs.get("features"), rest or None)

    def base_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False
    ) -> Any:
        """Inside `compute_losses`, the loss of the Trainer that this one is mixed with."""
        count = self._items_in_step
        result: Any = super().compute_loss(
            model, dict(inputs), return_outputs=return_outputs, num_items_in_batch=count
        )
        is_share_of_step = getattr(self, "loss_is_scaled_for_ga", None)
        if is_share_of_step is None:
            by_tokens = self.model_accepts_loss_kwargs and count is not None
            is_share_of_step = by_tokens or self.compute_loss_func is not None
        factor = self._micro_batches if is_share_of_step else 1
        return (result[0] * factor, result[1]) if return_outputs else result * factor

    @property
    def surgery(self) -> ReconciledOptimizer:
        """The wrapper, once training has begun. A callback may assign its `rule`."""
        found = self._wrapper()
        if found is None:
            raise RuntimeError(
                "The optimizer has not been wrapped. If you override create_optimizer, set "
                "self.optimizer and then return super().create_optimizer()."
            )
        return found

    # The Trainer's own methods

    def create_accelerator_and_postprocess(self) -> None:
        # A round finds unused parameters itself, and DDP's search hides features from autograd.
        if self.args.ddp_find_unused_parameters is None:
            self.args.ddp_find_unused_parameters = False
        super().create_accelerator_and_postprocess()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._wrapper() is None:
            options: dict[str, Any] = self._surgery_options
            optimizer = ReconciledOptimizer(optimizer, scaler=self.accelerator.scaler, **options)
            self.optimizer = optimizer
        return optimizer

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._train_means.take(self.accelerator, "loss")  # An earlier run's, never logged.
        return super().train(*args, **kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """The losses' sum, cut from their graph: the Trainer's backward pass reaches nothing."""
        count = self._items_in_step = num_items_in_batch
        if count is not None:
            ranks = self.args.world_size if self.args.average_tokens_across_devices else 1
            count = count / (self._micro_batches * ranks)
        result = _checked(self.compute_losses(model, inputs, count))
        values = torch.stack([self._value(loss) for loss in result.losses.values()])
        if self._for_round is not None:
            self._for_round.append(result)
            weight = 1 / self._micro_batches
            for name, value in zip(result.losses, values, strict=True):
                self._train_means.add(name, value, weight)
            return values.sum().requires_grad_()
        # One row per sample, so that a last batch counts for what it holds, as in `eval_loss`.
        rows = self.accelerator.gather_for_metrics(values.repeat(self.args.eval_batch_size, 1))
        for name, value in zip(result.losses, rows.mean(0), strict=True):
            self._eval_means.add(name, value, len(rows))
        if return_outputs and result.outputs is None:
            raise ValueError(
                "Predictions need the model's outputs: have compute_losses return "
                "TaskLosses(losses, outputs=outputs)."
            )
        return (values.sum(), result.outputs) if return_outputs else values.sum()

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        surgery, micro_batches = self.surgery, self.current_gradient_accumulation_steps
        computed = self._for_round = []
        try:
            # Other trainers generate samples and count steps in here.
            super().training_step(model, inputs, num_items_in_batch)
        finally:
            self._for_round = None
        if len(computed) != 1:
            raise RuntimeError(
                f"Expected the base class's training_step to call compute_loss once, found "
                f"{len(computed)} calls."
            )
        losses, features = computed[0].losses, computed.pop().features
        if features is not None:
            check_features_are_not_casts(losses.values(), features)
        shares = {name: loss / micro_batches for name, loss in losses.items()}
        scaled = {name: self._scaled(share) for name, share in shares.items()}
        surgery.backward(scaled, features=features, defer=not self.accelerator.sync_gradients)
        return sum(map(self._value, shares.values()))

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        if not prediction_loss_only:
            return super().prediction_step(model, inputs, False, ignore_keys=ignore_keys)
        # The Trainer would skip the losses unless it recognised the labels' names.
        inputs = self._prepare_inputs(inputs)
        count = self._get_num_items_in_batch([inputs], self.args.device)
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, inputs, num_items_in_batch=count), None, None

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:  # type: ignore[override,unused-ignore]
        self._eval_means.take(self.accelerator, "loss")  # Those of calls outside an evaluation.
        kwargs["metric_key_prefix"] = metric_key_prefix
        output: Any = super().evaluation_loop(*args, **kwargs)
        output.metrics.update(self._eval_means.take(self.accelerator, f"{metric_key_prefix}_loss"))
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._train_means.take(self.accelerator, "loss"))
        super().log(logs, *args, **kwargs)

    @property
    def _micro_batches(self) -> int:
        return 1 if self._for_round is None else int(self.current_gradient_accumulation_steps)

    def _wrapper(self) -> ReconciledOptimizer | None:
        optimizer: Any = self.optimizer
        while optimizer is not None and not isinstance(optimizer, ReconciledOptimizer):
            optimizer = getattr(optimizer, "optimizer", None)  # accelerate wraps ours in its own
        return optimizer  # type: ignore[no-any-return,unused-ignore]

    def _value(self, loss: Tensor | float) -> Tensor:
        value = loss.detach().reshape(()) if isinstance(loss, Tensor) else torch.tensor(loss)
        return value.to(self.args.device, torch.float32)

    def _scaled(self, loss: Tensor | float) -> Any:
        scaler = self.accelerator.scaler
        trained = isinstance(loss, Tensor) and loss.requires_grad
        return scaler.scale(loss) if trained and scaler is not None else loss


def _checked(result: object) -> TaskLosses:
    losses = result.losses if isinstance(result, TaskLosses) else result
    if not (isinstance(losses, Mapping) and losses):
        raise TypeError(f"Expected compute_losses to give a dict of losses, found {losses!r}.")
    for name, loss in losses.items():
        if not (loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, int | float)):
            found = tuple(loss.shape) if isinstance(loss, Tensor) else loss
            raise TypeError(f"Expected the loss {name!r} to be a scalar, found {found!r}.")
    return result if isinstance(result, TaskLosses) else TaskLosses(losses)
