"""The gradients that the wrapper holds: taken out of `.grad`, and kept apart by group."""

from __future__ import annotations

import operator
import weakref
from typing import Any, Container, Hashable, Iterator, List, Optional, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from gradsurgery._engine.batches import holds_something, in_layout_of, is_ordinary
from gradsurgery._engine.running_sum import add_into
from gradsurgery._torch_compat import add_each, coalesced_tensor, only_in, stored_values

#: One gradient for each parameter.
Table = List[Optional[Tensor]]


def take_gradients(parameters: Sequence[Tensor], only_read: Container[int] = ()) -> Table:
    """Empty every `.grad`. What anything else might reach is copied, unless it is `only_read`."""
    taken: list[Any] = [parameter.grad for parameter in parameters]
    # No variable may hold a gradient here, or it would count as someone else's.
    for index, parameter in enumerate(parameters):
        if taken[index] is None:
            continue
        parameter.grad = None
        if type(taken[index]) is not Tensor or taken[index].is_sparse:
            taken[index] = taken[index].detach().clone()
            continue
        if not (is_ordinary(taken[index]) and taken[index].stride() == parameter.stride()):
            taken[index] = in_layout_of(parameter, taken[index])
        if index not in only_read and not only_in(taken, index):
            taken[index] = taken[index].clone()
    return taken


def put_gradients(parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients):
        if gradient is not None and gradient.numel() == parameter.numel():
            parameter.grad = gradient


def add_tables(total: Table | None, added: Table) -> Table:
    return added if total is None else list(map(add_into, total, added))


class Held:
    """One step's groups. They outlive a round only if it is deferred or refused.

    Between rounds, users clear gradients in ways that no wrapper hears of: `model.zero_grad()`,
    `p.grad = None`, `p.grad.data.zero_()`. So `watch` leaves a mark, too small to matter, in the
    `.grad` of each parameter that something is held for. What has lost its mark is dropped.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        #: Every name so far, and whether it has taken part; a constant loss has not.
        self.names: dict[Hashable, bool] = {}
        self.losses: dict[Hashable, Tensor | float] = {}
        self.gradients: dict[Hashable, Table] = {}
        #: The total of the rounds that took one pass, and the weights that the rule gave them.
        self.blended: Table | None = None
        self.blended_weights: dict[Hashable, float] = {}
        #: What each group sends through each feature, and the features' Gram matrices over `names`.
        self.through_features: dict[tuple[int, Hashable], Table] = {}
        self.feature_gram: Tensor | None = None
        self._watched: list[int] = []
        self._hooks: list[Any] = []

    def tables(self) -> Iterator[Table]:
        yield from self.gradients.values()
        yield from self.through_features.values()
        if self.blended is not None:
            yield self.blended

    def add(self, name: Hashable, gradients: Table) -> None:
        self.names[name] = True
        self.gradients[name] = add_tables(self.gradients.get(name), gradients)

    def add_loss(self, name: Hashable, loss: Tensor | float) -> None:
        self.losses[name] = self.losses[name] + loss if name in self.losses else loss

    def follow(self, parameters: list[Tensor]) -> None:
        """Keep what belongs to these parameters. As with `.grad`, a replaced one starts empty."""
        before = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        places = [before.get(id(parameter)) for parameter in parameters]
        for table in self.tables():
            table[:] = [None if place is None else table[place] for place in places]
        watched = set(self._watched)
        self.parameters = parameters
        self._watched = [index for index, place in enumerate(places) if place in watched]
        if watched and not self._watched:
            self._drop_all()

    def check_fit(self, parameters: list[Tensor]) -> None:
        """The fused kernels trust the sizes, and `parameter.data = ...` can change them."""
        fits = len(parameters) == len(self.parameters)
        fits = fits and all(map(operator.is_, parameters, self.parameters))
        for table in self.tables():
            for parameter, gradient in zip(parameters, table):
                if gradient is not None and gradient.numel() != parameter.numel():
                    fits = False
        if not fits:
            raise RuntimeError(
                "The optimizer's parameters changed in the middle of a round. Densify, prune or "
                "add parameters after the loop over grouped()."
            )

    def watch(self) -> None:
        """Leave the marks. Each `.grad` must be ours to write to."""
        reference, dense = weakref.ref(self), []
        for index, column in enumerate(zip(*self.tables())):
            parameter, held = self.parameters[index], [each for each in column if each is not None]
            if not held:
                continue
            self._watched.append(index)
            if parameter.grad is None and not all(each.is_sparse for each in held):
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad is None or parameter.grad.is_sparse:
                mark = _sparse_mark(
                    parameter, held[0] if parameter.grad is None else parameter.grad
                )
                parameter.grad = add_into(parameter.grad, mark)
            else:
                dense.append(parameter.grad)
            if parameter.requires_grad:
                self._hooks.append(
                    parameter.register_hook(_looking_first(reference, id(parameter)))
                )
        for (_, dtype), firsts in _first_values(dense).items():
            add_each(list(firsts.values()), _mark(dtype))

    def drop_cleared(self, only: int | None = None) -> bool:
        """Drop what the user has cleared, of all parameters or of the one with this id.

        Returns whether nothing is left.
        """
        indices = [i for i in self._watched if only is None or id(self.parameters[i]) == only]
        gradients = [self.parameters[index].grad for index in indices]
        firsts = _read_first_values(gradients)
        cleared = {
            index
            for place, (index, gradient) in enumerate(zip(indices, gradients))
            if not (firsts.get(place) or holds_something(gradient))
        }
        if not cleared:
            return not self.names
        # An empty tensor, or an empty shard, has no room for a mark: it goes when all others do.
        roomless = {i for i in self._watched if not stored_values(self.parameters[i]).numel()}
        cleared -= roomless
        if cleared and cleared | roomless == set(self._watched):
            self._drop_all()
        elif cleared:
            self._watched = [index for index in self._watched if index not in cleared]
            for table in self.tables():
                for index in cleared:
                    table[index] = None
        return not self.names

    def _drop_all(self) -> None:
        self.stop_watching()
        Held.__init__(self, self.parameters)

    def stop_watching(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._watched, self._hooks = [], []

    def __getstate__(self) -> dict[str, Any]:
        self.drop_cleared()
        return {**self.__dict__, "_watched": [], "_hooks": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy of a parameter may or may not have its `.grad`.
        self.__dict__.update(state)
        put_gradients(self.parameters, without_marks(take_gradients(self.parameters)))
        self.watch()


def without_marks(gradients: Table) -> Table:
    """Gradients of our own, as they were before `Held.watch`."""
    firsts = _read_first_values(gradients)
    for index, gradient in enumerate(gradients):
        if gradient is not None and gradient.is_sparse:
            gradient = gradient.coalesce()
            values = gradient.values()
            sizes = values.abs().reshape(len(values), values.shape[1:].numel()).sum(1)
            kept = sizes != _mark(gradient.dtype)
            rest = coalesced_tensor(gradient.indices()[:, kept], values[kept], gradient.shape)
            gradients[index] = rest if kept.any() else None
        elif gradient is not None and firsts.get(index) == _mark(gradient.dtype):
            stored_values(gradient).as_strided((), ()).zero_()
    return gradients


def _looking_first(reference: weakref.ref[Held], key: int) -> Any:
    """A hook that looks for the mark before autograd adds to a `.grad` that may have lost it."""

    def hook(_: Tensor) -> None:
        held = reference()
        if held is not None:
            held.drop_cleared(key)

    return unserializable_hook(hook)


def _mark(dtype: torch.dtype) -> float:
    return 2.0**-24 if dtype == torch.float16 else torch.finfo(dtype).tiny


def _sparse_mark(parameter: Tensor, like: Tensor) -> Tensor:
    depth = like.sparse_dim()
    values = parameter.new_zeros((1, *parameter.shape[depth:]))
    values.view(-1)[:1] = _mark(parameter.dtype)
    indices = torch.zeros(depth, 1, dtype=torch.long, device=parameter.device)
    return coalesced_tensor(indices, values, parameter.shape)


def _first_values(gradients: Sequence[Tensor | None]) -> dict[Any, dict[int, Tensor]]:
    """A view of each dense gradient's first value, by device and dtype, then by position."""
    found: dict[Any, dict[int, Tensor]] = {}
    for place, gradient in enumerate(gradients):
        if gradient is not None and not gradient.is_sparse:
            values = stored_values(gradient.detach())
            if values.numel():
                found.setdefault((values.device, values.dtype), {})[place] = values.as_strided(
                    (), ()
                )
    return found


def _read_first_values(gradients: Sequence[Tensor | None]) -> dict[int, complex]:
    """With one wait for each device. A meta tensor has no values, and so keeps its mark."""
    read: dict[int, complex] = {}
    for (device, _), firsts in _first_values(gradients).items():
        stack = torch.stack(list(firsts.values()))
        read.update(zip(firsts, [1.0] * len(firsts) if device.type == "meta" else stack.tolist()))
    return read
