"""The Trainer's set-ups under which the groups' gradients cannot be kept apart."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

_ENGINES = {
    "DEEPSPEED": "DeepSpeed takes each gradient out of .grad during the backward pass",
    "MEGATRON_LM": "Megatron-LM runs the backward pass itself",
    "XLA": "on XLA the ranks' gradients meet only in step(), after the rule has run",
    "FSDP": (
        "under FSDP the Trainer turns gradient sync off between micro-batches, which mixes the "
        "groups, and its checkpoints leave the rule's state out"
    ),
}


def check_setup(trainer: Any) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    engine, optimizer = accelerator.distributed_type.value, getattr(args.optim, "value", args.optim)
    parallelism = getattr(accelerator, "parallelism_config", None)
    reasons = {
        _ENGINES.get(engine): engine in _ENGINES,
        "a model or sequence that is split across ranks has gradients that the Trainer reduces "
        "itself. Use DDP": (
            (parallelism is not None and parallelism.total_size > parallelism.dp_replicate_size)
            or getattr(trainer, "is_distributed_loading_by_transformers", False)
        ),
        "DataParallel gives one loss per GPU. Launch with torchrun, or show it one GPU": (
            args.n_gpu > 1
        ),
        f"the optimizer {optimizer!r} steps during the backward pass": (
            optimizer.endswith(("lomo", "layerwise"))
        ),
        "activation_offloading frees activations after one backward pass": (
            getattr(args, "activation_offloading", False)
        ),
    }
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(f"ReconciledTrainer cannot keep the losses apart: {reason}.")


def check_features_are_not_casts(losses: Iterable[Any], features: Any) -> None:
    """Under mixed precision, accelerate hands out float32 copies of a model's outputs.

    A loss from inside the model has then used the original, and would slip past the rule.
    """
    if isinstance(features, Mapping):
        features = features.values()
    nodes = [getattr(each, "grad_fn", None) for each in _as_iterable(features)]
    casts: set[Any] = {node for node in nodes if type(node).__name__ == "ToCopyBackward0"}
    if not casts:
        return
    originals = {node.next_functions[0] for node in casts}
    pending = [loss.grad_fn for loss in losses if isinstance(loss, Tensor)]
    seen = {None, *nodes}
    while pending:
        node: Any = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if originals.intersection(node.next_functions):
            raise ValueError(
                "The features are a float32 copy of the tensor that a loss depends on. Under mixed "
                "precision, call .float() on them inside the model, before the heads."
            )
        pending += [each for each, _ in node.next_functions]


def _as_iterable(features: Any) -> Any:
    return [features] if isinstance(features, Tensor) else features
