"""The kernels on a CPU: one numba call covers every column."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradsurgery._kernels import Column, Kernels, address_table, numba_kernels, numba_row_kernels
from gradsurgery._kernels.numba_runtime import on_threads, thread_count

_TYPE_SAMPLES = {torch.float32: np.empty(0, np.float32), torch.float64: np.empty(0, np.float64)}


class NumbaKernels(Kernels):
    def __init__(self, columns: Sequence[Column], outputs: Sequence[Tensor]) -> None:
        super().__init__(columns, outputs)
        self._table, self._threads = address_table(columns, outputs), thread_count()

    def _run(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        sample = _TYPE_SAMPLES[self.outputs[0].dtype]
        return on_threads(self._threads, kernel, self._table, sample, self._threads, *arguments)

    def gram(self) -> Tensor:
        return torch.from_numpy(self._run(numba_kernels.gram))

    def weighted_sum(self, weights: Tensor) -> None:
        self._run(numba_kernels.weighted_sum, weights.cpu().contiguous().numpy())

    def row_gram(self, start: int, stop: int) -> Tensor:
        gram = self._run(numba_row_kernels.row_gram, len(self.outputs[0]), start, stop)
        return torch.from_numpy(gram.transpose(2, 0, 1))

    def row_weighted_sum(self, weights: Tensor, start: int) -> None:
        by_group = np.ascontiguousarray(weights.numpy().T)
        self._run(numba_row_kernels.row_weighted_sum, len(self.outputs[0]), start, by_group)
