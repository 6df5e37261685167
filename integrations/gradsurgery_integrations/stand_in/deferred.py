"""A tensor that is computed only if it is used: few trainers read the depth, which is a render."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def deferred(compute: Callable[[], Tensor]) -> Tensor:
    recording = torch.is_grad_enabled()

    def value() -> Tensor:
        with torch.set_grad_enabled(recording):
            return compute()

    placeholder = torch.empty(0).as_subclass(_Deferred)
    placeholder.value = functools.cache(value)
    return placeholder


class _Deferred(Tensor):
    value: Callable[[], Tensor]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = {name: _computed(each) for name, each in (kwargs or {}).items()}
        return function(*_computed(args), **options)


def _computed(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(map(_computed, argument))
    return argument.value() if isinstance(argument, _Deferred) else argument
