"""The kernels on an NVIDIA GPU: a fixed number of launches, and no waiting for the device."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from gradsurgery._kernels import Column, Kernels, address_table
from gradsurgery._kernels import triton_kernels as kernels

_CHUNK = 16384
_ROWS = 128
_DTYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


class TritonKernels(Kernels):
    def __init__(self, columns: Sequence[Column], outputs: Sequence[Tensor]) -> None:
        super().__init__(columns, outputs)
        addresses = address_table(columns, outputs)
        chunks = (addresses[:, -1:] + (_CHUNK - 1)) // _CHUNK
        ends = chunks.cumsum(0)
        table = torch.from_numpy(np.concatenate([addresses, ends - chunks], axis=1))
        self._table = table.to(self.device, non_blocking=True)
        self._chunks = int(ends[-1, 0])
        self._types = {"K": self.group_count, "DTYPE": _DTYPES[outputs[0].dtype]}
        self._chunking = {
            "SLOTS": max(16, 1 << (len(outputs) - 1).bit_length()),
            "ALIGNED": not (addresses[:, :-1] & 15).any(),
            "CHUNK": _CHUNK,
        }

    def _on_device(self) -> Any:
        """Triton launches on the current device, wherever the tensors are."""
        if self.device.type != "cuda" or self.device.index == torch.cuda.current_device():
            return contextlib.nullcontext()
        return torch.cuda.device(self.device)

    def _empty(self, *size: int) -> Tensor:
        return torch.empty(size, dtype=torch.float64, device=self.device)

    def gram(self) -> Tensor:
        count, columns = self.group_count, len(self.outputs)
        side, block, warps = _gram_tile(count, self.outputs[0].dtype)
        partial, gram = self._empty(self._chunks, count, count), self._empty(columns, count, count)
        with self._on_device():
            kernels.chunk_grams[(self._chunks * (-(-count // side)) ** 2,)](
                self._table,
                columns,
                partial,
                SIDE=side,
                BLOCK=block,
                num_warps=warps,
                **self._types,
                **self._chunking,
            )
            kernels.column_grams[(gram.numel(),)](
                self._table, partial, gram, K=count, CHUNK=_CHUNK, BLOCK=1024
            )
        return gram

    def weighted_sum(self, weights: Tensor) -> None:
        weights = weights.to(self.device, non_blocking=True)
        block = 2048 if self.group_count <= 4 else 512
        strides = weights.stride(0) if len(weights) > 1 else 0, weights.stride(1)
        with self._on_device():
            kernels.weighted_sum[(self._chunks * (_CHUNK // block),)](
                self._table,
                len(self.outputs),
                weights,
                *strides,
                BLOCK=block,
                **self._types,
                **self._chunking,
            )

    def row_gram(self, start: int, stop: int) -> Tensor:
        count, rows = self.group_count, stop - start
        gram = self._empty(count, count, rows)
        with self._on_device():
            kernels.row_grams[(-(-rows // _ROWS), count * (count - 1))](
                self._table,
                len(self.outputs),
                len(self.outputs[0]),
                start,
                rows,
                gram,
                self.shared,
                ROWS=_ROWS,
                WIDTH=8,
                **self._types,
            )
        return gram.permute(2, 0, 1)

    def row_weighted_sum(self, weights: Tensor, start: int) -> None:
        rows = len(weights)
        with self._on_device():
            kernels.row_weighted_sum[(-(-rows // 256), len(self.outputs))](
                self._table,
                len(self.outputs[0]),
                start,
                rows,
                weights,
                *weights.stride(),
                self.shared,
                ROWS=256,
                BLOCK=1024,
                **self._types,
            )


def _gram_tile(count: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """A tile's side, the values that it takes per step, and its warps."""
    if count == 2:
        return 2, 512, 4
    # Triton cannot feed half precision to the float64 matrix units, and float64 needs more
    # shared memory than small cards have.
    if count <= 8 or dtype != torch.float32:
        return 4, 256, 2
    return (16, 64, 2) if count <= 16 else (32, 64, 4)
