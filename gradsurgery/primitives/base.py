"""What an implementation of the primitives must offer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

#: One parameter's gradients, one for each group.
Column = Sequence[Tensor]


def float64_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device


class Primitives(ABC):
    """Gram matrices and weighted sums over T columns of K gradients each.

    All tensors are real, contiguous, not empty, and of one dtype and device. A column's output is
    either its first gradient or overlaps nothing. Gram matrices are formed and added up in
    float64, in a fixed order. The row methods need all tensors to have the same leading size.
    """

    def __init__(self, columns: Sequence[Column], outputs: Sequence[Tensor]) -> None:
        self.columns, self.outputs = columns, outputs
        self.group_count = len(columns[0])
        #: Where the Gram matrices are made and the weights are expected.
        self.device = float64_device(outputs[0].device)

    @staticmethod
    def runs_on(device: torch.device) -> bool:
        return True

    @abstractmethod
    def gram(self) -> Tensor:
        """Each column's Gram matrix: (T, K, K)."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> None:
        """Fill the outputs, given float64 weights (T, K), or (1, K) for all columns."""

    @abstractmethod
    def row_gram(self, start: int, stop: int) -> Tensor:
        """Each row's Gram matrix over all columns: (stop - start, K, K), rows innermost."""

    @abstractmethod
    def row_weighted_sum(self, weights: Tensor, start: int) -> None:
        """Fill the outputs' rows from `start` on, given float64 weights (rows, K)."""


def address_table(columns: Sequence[Column], outputs: Sequence[Tensor]) -> npt.NDArray[np.int64]:
    """For each column, the addresses of its K gradients and its output, then its size."""
    entries: list[int] = []
    address = Tensor.data_ptr
    for column, output in zip(columns, outputs, strict=True):
        entries += map(address, column)
        entries += address(output), output.numel()
    return np.array(entries, dtype=np.int64).reshape(len(outputs), -1)
