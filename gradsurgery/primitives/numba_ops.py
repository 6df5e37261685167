"""The primitives on a CPU: one numba call covers every column."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradsurgery.primitives import numba_kernels as kernels
from gradsurgery.primitives.base import Column, Primitives, address_table

_TYPE_SAMPLES = {torch.float32: np.empty(0, np.float32), torch.float64: np.empty(0, np.float64)}
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    # OpenMP's threads do not survive a fork, and numba aborts a child that asks for them.
    os.register_at_fork(after_in_child=_note_fork)


class NumbaPrimitives(Primitives):
    def __init__(self, columns: Sequence[Column], outputs: Sequence[Tensor]) -> None:
        super().__init__(columns, outputs)
        threads = 1 if _forked else torch.get_num_threads()
        self._job = address_table(columns, outputs), _TYPE_SAMPLES[outputs[0].dtype], threads

    def gram(self) -> Tensor:
        return torch.from_numpy(kernels.gram(*self._job))

    def weighted_sum(self, weights: Tensor) -> None:
        kernels.weighted_sum(*self._job, weights.contiguous().numpy())

    def row_gram(self, start: int, stop: int) -> Tensor:
        gram = kernels.row_gram(*self._job, len(self.outputs[0]), start, stop)
        return torch.from_numpy(gram).permute(2, 0, 1)

    def row_weighted_sum(self, weights: Tensor, start: int) -> None:
        by_group = weights.T.contiguous().numpy()
        kernels.row_weighted_sum(*self._job, len(self.outputs[0]), start, by_group)
