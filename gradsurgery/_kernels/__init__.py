"""The only code that reads or writes whole gradients: Gram matrices and weighted sums."""

from __future__ import annotations

import functools
import importlib
import os
from abc import ABC, abstractmethod
from typing import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

#: One parameter's gradients, one for each group.
Column = Sequence[Tensor]


def float64_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device


class Kernels(ABC):
    """Gram matrices and weighted sums over T columns of K gradients each.

    All tensors are real, contiguous, not empty, and of one dtype and device. A column's output is
    either its first gradient or overlaps nothing. Gram matrices are float64, and added up in a
    fixed order. The row methods need all tensors to have the same leading size.
    """

    def __init__(self, columns: Sequence[Column], outputs: Sequence[Tensor]) -> None:
        self.columns, self.outputs = columns, outputs
        self.group_count = len(columns[0])
        #: Where the rows' Gram matrices are made, and their weights are expected.
        self.device = float64_device(outputs[0].device)
        #: One flag for each column, on a GPU: the row methods only sum the columns without it.
        self.shared: Tensor | None = None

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
    for column, output in zip(columns, outputs):
        entries += map(address, column)
        entries += address(output), output.numel()
    return np.array(entries, dtype=np.int64).reshape(len(outputs), -1)


def kernels_for(columns: Sequence[Column], outputs: Sequence[Tensor]) -> Kernels:
    """The quickest implementation at hand for these tensors, all of one device and dtype."""
    sample = outputs[0]
    choice = os.environ.get("GRADSURGERY_KERNELS", "fused")
    return _implementation(sample.device, sample.dtype, type(sample), choice)(columns, outputs)


@functools.lru_cache(maxsize=None)
def _implementation(
    device: torch.device, dtype: torch.dtype, tensor_type: type, choice: str
) -> type[Kernels]:
    if choice not in ("fused", "torch"):
        raise ValueError(f"Expected GRADSURGERY_KERNELS to be fused or torch, found {choice!r}.")
    library = "torch"
    # Fused kernels work on addresses, which a tensor subclass may not have.
    if choice == "fused" and tensor_type is Tensor:
        wide = dtype in (torch.float32, torch.float64)
        if device.type == "cpu" and wide and _installed("numba", (0, 59)):
            library = "numba"
        elif (wide or dtype in (torch.float16, torch.bfloat16)) and triton_runs_on(device):
            library = "triton"
    module = importlib.import_module(f"{__name__}.{library}_ops")
    implementation: type[Kernels] = getattr(module, f"{library.title()}Kernels")
    return implementation


@functools.lru_cache(maxsize=None)
def triton_runs_on(device: torch.device) -> bool:
    """Only where our kernels have passed: Triton 3.6 on, and no earlier card than Ampere."""
    if device.type != "cuda" or torch.version.hip or not _installed("triton", (3, 6)):
        return False
    if torch.cuda.get_device_capability(device) < (8,):
        return False
    # Triton needs a C compiler and Python's headers at run time, which slim images lack.
    try:
        with torch.cuda.device(device):
            importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception:
        return False
    return True


def _installed(library: str, oldest: tuple[int, int]) -> bool:
    # Beside a NumPy or a driver that it was not built for, an import fails in many ways.
    try:
        version = importlib.import_module(library).__version__
        return tuple(int(part) for part in version.split(".")[:2]) >= oldest
    except Exception:
        return False
