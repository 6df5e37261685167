"""Takes gradients out of `.grad`, so that each can be overwritten without harming another."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from gradsurgery.layout import in_layout_of, is_ordinary
from gradsurgery.running_sum import RunningSum


def _holders(gradient: Tensor) -> tuple[int, int]:
    """How many references there are to the tensor, and to its memory."""
    return sys.getrefcount(gradient), torch._C._storage_Use_Count(gradient.untyped_storage()._cdata)


def _holders_when_alone() -> tuple[int, int]:
    gradient = torch.empty(1, device="cpu")
    return _holders(gradient)


_ALONE = _holders_when_alone()


class Collector:
    """Autograd's gradients belong to nobody else and are simply taken.

    A gradient that something else still refers to is *borrowed*. It may be a buffer that the next
    turn overwrites, which nothing shows in advance. So borrowed gradients are copied and watched
    for one round. If they stay put and apart, later rounds use them directly, and keep watching.
    """

    def __init__(self) -> None:
        self._borrowed: Literal["unproven", "steady", "reused"] = "unproven"
        self._watched: list[tuple[Tensor, int]] = []
        self._addresses: set[int] = set()
        self._borrowing_turns = 0

    def take(self, parameters: Sequence[Tensor], *, keep: bool = False) -> list[Tensor | None]:
        """Empty every `.grad`. With `keep`, the result is safe beyond the end of the round."""
        taken: list[Tensor | None] = []
        watched, addresses = self._watched, self._addresses
        watched_before, trusted = len(watched), self._borrowed == "steady" and not keep
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is None:
                taken.append(None)
                continue
            parameter.grad = None
            if type(gradient) is not Tensor or gradient.is_sparse:
                taken.append(gradient.detach().clone())
                continue
            if not (is_ordinary(gradient) and gradient.stride() == parameter.stride()):
                gradient = in_layout_of(parameter, gradient)
            if trusted or _holders(gradient) != _ALONE:
                address = gradient.data_ptr()
                if not keep:
                    watched.append((gradient, gradient._version))
                if not trusted or address in addresses:
                    gradient = gradient.clone()
                addresses.add(address)
            taken.append(gradient)
        self._borrowing_turns += len(self._watched) > watched_before
        return taken

    def check_untouched(self) -> None:
        """Call after the last turn, before anything is written."""
        self._check_versions()
        if self._borrowed == "unproven" and self._borrowing_turns > 1:
            self._borrowed = "reused" if self._overlap() else "steady"

    def add_to(self, total: RunningSum, gradients: Sequence[Tensor | None]) -> None:
        """Hand a turn's gradients over to a total. Only the totals need watching after that."""
        self._check_versions()
        total.add(gradients)
        if self._borrowed == "steady" and self._watched:
            self._watched = [(each, each._version) for each in total.totals if each is not None]
            self._addresses = {each.data_ptr() for each, _ in self._watched if not each.is_sparse}

    def _check_versions(self) -> None:
        if all(gradient._version == version for gradient, version in self._watched):
            return
        was_trusted, self._borrowed = self._borrowed == "steady", "reused"
        if was_trusted:
            raise RuntimeError(
                "A tensor that an earlier turn left in .grad was overwritten by a later turn, so "
                "that group's gradient is lost. Call zero_grad() and repeat the round: such "
                "tensors are now copied."
            )

    def release(self) -> None:
        self._watched, self._addresses, self._borrowing_turns = [], set(), 0

    def _overlap(self) -> bool:
        spans = sorted((each.data_ptr(), each.nbytes) for each, _ in self._watched if each.numel())
        return any(start + size > after for (start, size), (after, _) in pairwise(spans))
