"""Every private torch call, and every difference between the torch versions from 1.12 on.

Private names are looked up with a fallback or at the time of use, so a rename in torch cannot
break `import gradsurgery`.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import types
import weakref
from typing import Any, Callable, Sequence, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_BEFORE_2_1, _BEFORE_2_4 = (torch.__version__ < version for version in ("2.1", "2.4"))

is_cpu: Callable[[Tensor], bool] = (
    operator.attrgetter("is_cpu")
    if hasattr(Tensor, "is_cpu")
    else lambda tensor: tensor.device.type == "cpu"
)


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def version_of(tensor: Tensor) -> int:
    """A count that grows with each write to the tensor."""
    return getattr(tensor, "_version", 0)


def stored_values(tensor: Any) -> Tensor:
    """The dense tensor behind a sparse one or this rank's shard; any other as it is."""
    if is_dtensor(tensor):
        tensor = tensor.to_local()
    values: Tensor = tensor._values() if tensor.is_sparse else tensor
    return values


def coalesced_tensor(indices: Tensor, values: Tensor, size: torch.Size) -> Tensor:
    if _BEFORE_2_1:
        return torch.sparse_coo_tensor(indices, values, size)._coalesced_(True)
    return torch.sparse_coo_tensor(indices, values, size, check_invariants=False, is_coalesced=True)


# Who holds a tensor's memory


def _holders(tensors: list[Any], index: int) -> tuple[Any, ...]:
    storage = tensors[index].untyped_storage()
    return (
        sys.getrefcount(tensors[index]),
        tensors[index]._use_count(),
        sys.getrefcount(storage),
        torch._C._storage_Use_Count(storage._cdata),
        storage.resizable(),  # False for memory that NumPy or an extension can reach.
        tensors[index].is_cpu and storage.is_shared(),
    )


def _holders_when_alone() -> tuple[Any, ...] | None:
    try:
        return _holders([torch.empty(1, device="cpu")], 0)
    except Exception:
        return None


_ALONE = _holders_when_alone()


def only_in(tensors: list[Any], index: int) -> bool:
    """Whether provably nothing but this list reaches the tensor's memory. Old torch cannot tell."""
    return _ALONE is not None and _holders(tensors, index) == _ALONE


# One launch for many tensors


def _for_each(name: str) -> Callable[..., Any]:
    fused = getattr(torch, f"_foreach_{name}", None)

    def call(tensors: list[Tensor], *others: Any, **options: Any) -> Any:
        if not tensors:
            return []
        if fused is not None:
            return fused(tensors, *others, **options)
        columns = [each if isinstance(each, list) else [each] * len(tensors) for each in others]
        return [getattr(tensor, name)(*row, **options) for tensor, *row in zip(tensors, *columns)]

    return call


add_each, copy_each, scale_each = _for_each("add_"), _for_each("copy_"), _for_each("mul_")
norm_each = _for_each("norm")


def segment_sums(values: Tensor, lengths: Tensor) -> Tensor:
    """Sums of runs along the first axis. Unlike `index_add_`, in a fixed order on a GPU too."""
    return torch.segment_reduce(values.contiguous(), "sum", lengths=lengths, unsafe=True)


def cpu_rounds_products() -> bool:
    """Whether the user lets float32 matrix products on a CPU use fewer bits."""
    if torch.is_autocast_cpu_enabled() if _BEFORE_2_4 else torch.is_autocast_enabled("cpu"):
        return True
    settings = getattr(torch.backends.mkldnn, "matmul", None)
    if hasattr(settings, "fp32_precision"):
        return cast(Any, settings).fp32_precision not in ("none", "ieee")
    return torch.get_float32_matmul_precision() == "medium"


# Optimizers


def before_step(optimizer: Any, method: Callable[[Any], None]) -> None:
    """Call `method(optimizer)` before each step, for as long as the method's object lives."""
    reference = weakref.WeakMethod(method)

    def hook(stepped: Any, *_: Any) -> None:
        alive = reference()
        if alive is not None:
            alive(stepped)

    if hasattr(optimizer, "_optimizer_step_pre_hooks"):
        owner = cast(Any, method).__self__
        weakref.finalize(owner, optimizer.register_step_pre_hook(hook).remove)
    elif not hasattr(optimizer, "register_step_pre_hook"):
        original = vars(optimizer).get("step")

        @functools.wraps(optimizer.step)
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            hook(self)
            if original is None:
                return type(self).step(self, *args, **kwargs)
            return original(*args, **kwargs)

        del step.__wrapped__
        # A bound method, because schedulers take `step` apart and bind it again.
        optimizer.step = types.MethodType(step, optimizer)


def unscales_in_step(optimizer: Any) -> bool:
    # Not getattr: a proxy would answer for an optimizer that the scale would never reach.
    return bool(vars(optimizer).get("_step_supports_amp_scaling"))


def inside_scaler_step() -> bool:
    """Whether an enabled GradScaler's `step` is among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "step":
            caller = frame.f_locals.get("self")
            if hasattr(type(caller), "unscale_") and cast(Any, caller).is_enabled():
                return True
        frame = frame.f_back
    return False


# The compiler


def untraced(function: Function) -> Function:
    """Like `torch.compiler.disable`, without importing the compiler along with the library."""
    disable = getattr(sys.modules.get("torch._compile"), "_disable_dynamo", None)
    return function if disable is None else cast(Function, disable(function))


def let_compiled_graphs_be_retained() -> None:
    """A compiled backward pass may overwrite what it saved, and then cannot run once per loss."""
    try:
        from torch._functorch import config
    except ImportError:
        return
    if getattr(config, "donated_buffer", False):
        config.donated_buffer = False
        # What is compiled already would go on overwriting, now without torch's check.
        if getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0):
            torch.compiler.reset()


def hides_its_inside(node: Any) -> bool:
    """Whether an autograd node stands for a whole compiled, checkpointed or DDP forward pass."""
    return type(node).__name__.startswith(("CompiledFunction", "CheckpointFunction", "_DDPSink"))


def runs_own_backward(node_type: type) -> bool:
    """Whether such autograd nodes reach parameters that the graph does not show."""
    return node_type.__name__.startswith("CheckpointFunction")


# Distributed


def ranks_of(group: Any) -> tuple[int, ...]:
    c10d: Any = torch.distributed.distributed_c10d
    if hasattr(c10d, "get_process_group_ranks"):
        return tuple(c10d.get_process_group_ranks(group))
    return tuple(c10d._pg_group_ranks[group])


def arm_reducer(module: Any, losses: Sequence[Tensor]) -> None:
    """Have DDP average the next backward pass, as its forward pass does outside `no_sync()`."""
    module.reducer.prepare_for_backward(list(losses) if module.find_unused_parameters else [])
    module.require_forward_param_sync = True


def disarm_reducer(module: Any, trained: Sequence[Tensor]) -> None:
    """End DDP's wait for the backward pass of an earlier forward pass."""
    if hasattr(module.reducer, "_reset_state"):
        module.reducer._reset_state()
    elif module.require_forward_param_sync:
        # Older torch can only be given one: zeros, for every parameter.
        before = [None if each.grad is None else each.grad.clone() for each in trained]
        for parameter in trained:
            parameter.grad = None
        with torch.enable_grad():
            nothing = cast(Tensor, sum(each.sum() for each in trained)) * 0
        arm_reducer(module, [nothing])
        nothing.backward()
        for parameter, gradient in zip(trained, before):
            parameter.grad = gradient
