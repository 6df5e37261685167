"""Pauses DDP, which would average only one backward pass per forward pass, and whole models."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def synced_parameters(module: DistributedDataParallel) -> list[Tensor]:
    ignored = module.parameters_to_ignore
    return [each for name, each in module.module.named_parameters() if name not in ignored]


def pause(modules: Sequence[DistributedDataParallel]) -> contextlib.ExitStack:
    """Closing the result resumes them."""
    if any(module.static_graph for module in modules):
        raise RuntimeError(
            "DDP's static_graph=True allows one backward pass per step, and a round has one per "
            "group. Leave it off."
        )
    paused = contextlib.ExitStack()
    for module in modules:
        _disarm(module)
        if module.require_backward_grad_sync:
            # no_sync() also stops the broadcast of buffers; this resumes it.
            paused.callback(setattr, module, "require_forward_param_sync", True)
        paused.enter_context(module.no_sync())
    return paused


def _disarm(module: DistributedDataParallel) -> None:
    """A forward pass made before the round has left the reducer waiting for a backward pass."""
    if hasattr(module.reducer, "_reset_state"):
        module.reducer._reset_state()
    elif module.require_forward_param_sync and not module.find_unused_parameters:
        # Older torch can only be given one: zeros, for every parameter.
        trained = [each for each in synced_parameters(module) if each.requires_grad]
        empty = [each for each in trained if each.grad is None]
        torch.autograd.backward(trained, [torch.zeros_like(each) for each in trained])
        for parameter in empty:
            parameter.grad = None
