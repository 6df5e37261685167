"""One or several optimizers, seen as one."""

from __future__ import annotations

import contextlib
from collections import abc
from typing import Any, Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping, Union

from torch import Tensor, enable_grad
from torch.optim import LBFGS, Optimizer

Optimizers = Union[Optimizer, Mapping[Any, Optimizer], Iterable[Optimizer]]
#: Parameters by their own name, their group's, their optimizer's key, or as tensors.
Selection = Union[Iterable[Union[Hashable, Tensor]], str, Tensor]


class InnerOptimizers:
    """Keeps nothing about parameters: densification replaces them, so they are read afresh."""

    def __init__(self, optimizers: Optimizers) -> None:
        if isinstance(optimizers, Iterable) and not isinstance(optimizers, (Optimizer, Mapping)):
            optimizers = optimizers if isinstance(optimizers, list) else list(optimizers)
        self.given: Any = optimizers
        if not self.by_key():
            raise ValueError("Expected at least one optimizer, found none.")
        for optimizer in self.all():
            if not isinstance(optimizer, Optimizer):
                raise TypeError(
                    "Expected a torch optimizer, or a mapping or sequence of them, found "
                    f"{type(optimizer).__name__}."
                )
        if len({id(optimizer) for optimizer in self.all()}) < len(self.all()):
            raise ValueError("The same optimizer was given twice, and would step twice.")

    @property
    def single(self) -> Optimizer | None:
        return self.given if isinstance(self.given, Optimizer) else None

    def by_key(self) -> Mapping[Any, Optimizer]:
        if isinstance(self.given, list):
            return dict(enumerate(self.given))
        return self.given if isinstance(self.given, abc.Mapping) else {None: self.given}

    def all(self) -> list[Optimizer]:
        return [self.given] if self.single is not None else list(self.by_key().values())

    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.all() for group in optimizer.param_groups]

    def parameters(self) -> list[Tensor]:
        """Each once, though tied weights may be listed twice."""
        listed = [each for group in self.param_groups() for each in group["params"]]
        return list(dict(zip(map(id, listed), listed)).values())

    def group_numbers(self) -> list[int]:
        """For each of `parameters()`, the position of the first group that holds it."""
        numbers: dict[int, int] = {}
        for number, group in enumerate(self.param_groups()):
            for parameter in group["params"]:
                numbers.setdefault(id(parameter), number)
        return list(numbers.values())

    def defaults(self) -> dict[str, Any]:
        """The first optimizer's defaults, as far as all have them. Schedulers look for keys."""
        first, *others = self.all()
        shared = [key for key in first.defaults if all(key in each.defaults for each in others)]
        return {key: first.defaults[key] for key in shared}

    def labels(self) -> list[str]:
        """A distinct name for each of `parameters()` that outlasts its replacement."""
        labels: dict[str, None] = {}
        for position, (_, label, _) in enumerate(self._described()):
            labels[f"{label}#{position}" if label in labels else label] = None
        return list(labels)

    def names_for(self, selection: Selection, option: str) -> set[Hashable]:
        """A selection as names, so that it still holds once its tensors have been replaced."""
        described, labels = self._described(), self.labels()
        known = {name for _, _, names in described for name in names} | set(labels)
        by_identity = {id(entry[0]): label for entry, label in zip(described, labels)}
        names: set[Hashable] = set()
        for item in [selection] if isinstance(selection, (str, Tensor)) else selection:
            if isinstance(item, Tensor):
                if id(item) not in by_identity:
                    raise ValueError(f"{option}: a {tuple(item.shape)} tensor is in no optimizer.")
                names.add(by_identity[id(item)])
            elif item in known:
                names.add(item)
            else:
                found = ", ".join(sorted(map(repr, known)))
                raise ValueError(f"{option}: nothing is named {item!r}. Names: {found}.")
        return names

    def indices_of(self, names: set[Hashable]) -> list[int]:
        if not names:
            return []
        entries = enumerate(zip(self._described(), self.labels()))
        return [
            i for i, (entry, label) in entries if label in names or not names.isdisjoint(entry[2])
        ]

    def _described(self) -> list[tuple[Tensor, str, list[Hashable]]]:
        """Each parameter with its label and the names of what holds it."""
        described: dict[int, tuple[Tensor, str, list[Hashable]]] = {}
        for key, optimizer in self.by_key().items():
            for number, group in enumerate(optimizer.param_groups):
                holders = [name for name in (key, group.get("name")) if name is not None]
                path = list(dict.fromkeys(map(str, holders)))
                if "name" not in group and len(optimizer.param_groups) > 1:
                    path.append(f"group{number}")
                own_names = group.get("param_names", ())
                for index, parameter in enumerate(group["params"]):
                    if index < len(own_names):
                        label = own_names[index]
                    elif path and len(group["params"]) == 1:
                        label = ".".join(path)
                    else:
                        label = ".".join([*path, f"param{index}"])
                    described.setdefault(id(parameter), (parameter, label, holders))
        return list(described.values())

    @contextlib.contextmanager
    def zero_grad_replaced(self, replacement: Callable[..., None]) -> Iterator[None]:
        """Torch has no hook for `zero_grad`."""
        before = [(vars(each), vars(each).get("zero_grad")) for each in self.all()]
        for attributes, _ in before:
            attributes["zero_grad"] = replacement
        try:
            yield
        finally:
            for attributes, own in before:
                attributes.pop("zero_grad", None)
                if own is not None:
                    attributes["zero_grad"] = own

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if self.single is not None or len(self.given) == 1:
            return self.all()[0].step(*args, **kwargs)
        if any(isinstance(optimizer, LBFGS) for optimizer in self.all()):
            raise ValueError("LBFGS calls its closure again and again, so wrap it on its own.")
        closure: Callable[[], Any] | None = kwargs.pop("closure", None)
        if args and (args[0] is None or callable(args[0])):
            closure, args = args[0], args[1:]
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        for optimizer in self.all():
            optimizer.step(*args, **kwargs)
        return loss


class JointState(MutableMapping[Tensor, Any]):
    """The `state` of several optimizers. Each entry lives in the one that holds its parameter."""

    def __init__(self, inner: InnerOptimizers) -> None:
        self._optimizers = inner.all()

    def _home(self, parameter: Tensor) -> Any:
        for optimizer in self._optimizers:
            if parameter in optimizer.state:
                return optimizer.state
        for optimizer in self._optimizers:
            if any(
                each is parameter for group in optimizer.param_groups for each in group["params"]
            ):
                return optimizer.state
        raise KeyError("The parameter is in none of the optimizers: put it in its group first.")

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in optimizer.state for optimizer in self._optimizers)

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self._home(parameter)[parameter] if parameter in self else default

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._home(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, value: Any) -> None:
        self._home(parameter)[parameter] = value

    def __delitem__(self, parameter: Tensor) -> None:
        del self._home(parameter)[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for optimizer in self._optimizers for parameter in optimizer.state)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._optimizers)
