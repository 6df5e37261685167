"""The DDP modules of this process, and the pausing of their averaging.

DDP averages only one backward pass per forward pass, so a round of several must pause it. A
parameter does not know its module, and a search of live objects misses frozen ones, so importing
this module has every DDP module note itself when it is made.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from typing import Any, Sequence

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradsurgery._torch_compat import disarm_reducer

MODULES: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def _noting(method: Any) -> Any:
    @functools.wraps(method)
    def noted(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        MODULES.add(self)

    return noted


def _note_older_modules() -> None:
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    older = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    MODULES.update(module for module in older if hasattr(module, "reducer"))
    if frozen:
        gc.freeze()


for _name in ("__init__", "__setstate__"):
    setattr(DistributedDataParallel, _name, _noting(getattr(DistributedDataParallel, _name)))
if dist.is_available() and dist.is_initialized():
    _note_older_modules()


def synced_parameters(module: DistributedDataParallel) -> list[Tensor]:
    ignored = module.parameters_to_ignore
    return [each for name, each in module.module.named_parameters() if name not in ignored]


def check_not_static(modules: Sequence[DistributedDataParallel]) -> None:
    if any(module.static_graph for module in modules):
        raise RuntimeError(
            "DDP's static_graph=True allows one backward pass per step, always the same, and a "
            "round may take one per group. Leave it off."
        )


def pause(modules: Sequence[DistributedDataParallel], paused: contextlib.ExitStack) -> None:
    """Until `paused` is closed."""
    for module in modules:
        disarm_reducer(module, [each for each in synced_parameters(module) if each.requires_grad])
        if module.require_backward_grad_sync:
            # no_sync() also stops the broadcast of buffers; this resumes it.
            paused.callback(setattr, module, "require_forward_param_sync", True)
        paused.enter_context(module.no_sync())
