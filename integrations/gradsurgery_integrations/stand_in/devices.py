"""The CPU in place of a device "cuda" that is written into a script."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# Replacing these is faster than a TorchFunctionMode, which would see every operation.
_FACTORIES = (
    *("arange", "as_tensor", "eye", "linspace", "normal", "randperm", "tensor"),
    *("empty", "full", "ones", "rand", "randint", "randn", "zeros"),
    *("empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"),
)


def redirect_cuda() -> None:
    if torch.cuda.Event is _ClockEvent:  # type: ignore[comparison-overlap]
        return
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    for kind in (Tensor, nn.Module):
        kind.to = _on_cpu(kind.to)  # type: ignore[method-assign]
        kind.cuda = lambda self, *_, **__: self  # type: ignore[method-assign]
    for name in ("empty_cache", "set_device", "synchronize"):
        setattr(torch.cuda, name, lambda *_, **__: None)
    torch.cuda.Event = _ClockEvent  # type: ignore[misc, assignment]


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def redirected(*arguments: Any, **options: Any) -> Any:
        if "device" in options:
            options["device"] = _cpu_for_cuda(options["device"])
        return function(*map(_cpu_for_cuda, arguments), **options)

    return redirected


def _cpu_for_cuda(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_cuda else value


class _ClockEvent:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.record()

    def record(self, stream: None = None) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_ClockEvent") -> float:
        return 1000 * (end._seconds - self._seconds)
