"""The `torch.optim.Optimizer` interface, forwarded to the inner optimizers one name at a time.

Nothing is inherited: the base class assumes state of its own. Of the other names only public
methods are forwarded, since attributes would promise GradScaler things that the wrapper lacks.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

from gradsurgery._torch_compat import unscales_in_step
from gradsurgery._wrapper.inner import InnerOptimizers, JointState
from gradsurgery._wrapper.state import State


class HookHandles:
    """Removes one hook from every optimizer that it was registered on."""

    def __init__(self, handles: Sequence[Any]) -> None:
        self._handles = handles

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> HookHandles:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _forwarded_hook(name: str, targets: slice = slice(None)) -> Callable[..., Any]:
    def register(self: ForwardingOptimizer, *args: Any, **kwargs: Any) -> Any:
        handles = [getattr(each, name)(*args, **kwargs) for each in self._inner.all()[targets]]
        return handles[0] if len(handles) == 1 else HookHandles(handles)

    return register


class ForwardingOptimizer(Optimizer):
    # Never rebound: Lightning's proxies subclass the wrapper, and would not share a new one.
    _state: State

    @property
    def _inner(self) -> InnerOptimizers:
        return self._state.settings.inner

    @property
    def optimizers(self) -> Any:
        """The inner optimizer, or the mapping or list of them."""
        return self._inner.given

    def _only(self, action: str) -> Optimizer:
        optimizers = self._inner.all()
        if len(optimizers) > 1:
            raise ValueError(f"{action} needs one optimizer. Choose it from `.optimizers`.")
        return optimizers[0]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        single = self._inner.single
        return self._inner.param_groups() if single is None else single.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._only("Assigning param_groups").param_groups = groups

    @property
    def state(self) -> Any:
        single = self._inner.single
        return JointState(self._inner) if single is None else single.state

    @state.setter
    def state(self, state: Any) -> None:
        self._only("Assigning state").state = state

    @property
    def defaults(self) -> dict[str, Any]:
        single = self._inner.single
        return self._inner.defaults() if single is None else single.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self._only("Assigning defaults").defaults = defaults

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._state.check_between_rounds("add_param_group()")
        self._only("add_param_group()").add_param_group(param_group)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Step every inner optimizer, passing on a closure, a mask or whatever it takes."""
        self._state.check_can_step()
        # GradScaler leaves these on the optimizer it was given, for fused steps to read.
        scaling = {key: self.__dict__[key] for key in _SCALING if key in self.__dict__}
        if not scaling:
            return self._inner.step(*args, **kwargs)
        for optimizer in self._inner.all():
            optimizer.__dict__.update(scaling)
        try:
            return self._inner.step(*args, **kwargs)
        finally:
            for optimizer in self._inner.all():
                for key in scaling:
                    del optimizer.__dict__[key]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return all(map(unscales_in_step, self._inner.all()))

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clear `.grad` as the inner optimizers do, and drop any deferred groups."""
        self._state.check_between_rounds("zero_grad()")
        self._state.drop_held()
        for optimizer in self._inner.all():
            optimizer.zero_grad(*(() if set_to_none is None else (set_to_none,)))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """A method of the inner optimizers' own, such as a schedule-free one's `eval`."""
        inner = [] if name.startswith("_") else self._inner.all()
        methods = [
            each for each in (getattr(o, name, None) for o in inner) if inspect.ismethod(each)
        ]
        if not methods:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if len(methods) == 1:
            return methods[0]
        return lambda *args, **kwargs: [method(*args, **kwargs) for method in methods]

    # Around a step of several optimizers, a hook runs once.
    register_step_pre_hook = _forwarded_hook("register_step_pre_hook", slice(1))
    register_step_post_hook = _forwarded_hook("register_step_post_hook", slice(-1, None))
    register_state_dict_pre_hook = _forwarded_hook("register_state_dict_pre_hook")
    register_state_dict_post_hook = _forwarded_hook("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _forwarded_hook("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _forwarded_hook("register_load_state_dict_post_hook")

    def __getstate__(self) -> dict[str, Any]:
        # Leaves out a scheduler's patched `step`, which would go on stepping the original.
        return {"_state": self._state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


_SCALING = ("grad_scale", "found_inf")
