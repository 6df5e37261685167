"""Columns of any kind, presented as the real, contiguous batches that the kernels take."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from gradsurgery._kernels import Column, Kernels, kernels_for
from gradsurgery._torch_compat import coalesced_tensor, is_cpu, stored_values

#: One gradient for each group or each parameter. None stands for zero.
Gradients = Sequence[Optional[Tensor]]
#: Plain inputs, a plain output to fill, and a function that returns it in the gradients' form.
Plain = Tuple[Sequence[Tensor], Tensor, Callable[[], Tensor]]


class Batch:
    """Columns of one device and dtype."""

    kernels: Kernels

    def __init__(self) -> None:
        self.indices: list[int] = []
        self.columns: list[Column] = []
        self.outputs: list[Tensor] = []


class Batches:
    """Some of a round's columns, ready for the kernels, and the way back from their outputs."""

    def __init__(
        self,
        columns: Mapping[int, Gradients],
        indices: Sequence[int],
        *,
        by_row: bool,
        in_place: bool,
        is_sharded: Callable[[int], bool] | None,
    ) -> None:
        self.indices = indices
        self._results: dict[int, Tensor] = {}
        self._finishers: dict[int, Callable[[], Tensor]] = {}
        batches: dict[Any, Batch] = {}
        for index in indices:
            column: Any = columns[index]
            if _is_plain(column):
                output = self._results[index] = column[0] if in_place else _empty_like(column[0])
            else:
                column, output, finish = _make_plain(column, by_row=by_row, in_place=in_place)
                self._finishers[index] = finish
            if output.numel():
                # Copies of a parameter must get the same random draws on every rank, so they
                # never share a batch with shards, whose sizes differ.
                key = output.device, output.dtype, is_sharded and is_sharded(index)
                batch = batches.get(key)
                if batch is None:
                    batch = batches[key] = Batch()
                batch.indices.append(index)
                batch.columns.append(column)
                batch.outputs.append(output)
        self.all = list(batches.values())
        for batch in self.all:
            batch.kernels = kernels_for(batch.columns, batch.outputs)
        self._is_one = len(self.all) == 1 and len(self.all[0].indices) == len(indices)

    def gram(self, group_count: int) -> Tensor:
        """Each column's Gram matrix, in the order of `indices`."""
        if self._is_one:
            return self.all[0].kernels.gram()
        device = self.all[0].kernels.device if self.all else torch.device("cpu")
        size = len(self.indices), group_count, group_count
        gram = torch.zeros(size, dtype=torch.float64, device=device)
        for batch in self.all:
            gram[self._positions(batch, device)] = batch.kernels.gram().to(device)
        return gram

    def share_of(self, batch: Batch, per_column: Tensor) -> Tensor:
        """A batch's entries of a table with one for each column, or one for all."""
        if len(per_column) == 1 or self._is_one:
            return per_column
        return per_column[self._positions(batch, per_column.device)]

    def _positions(self, batch: Batch, device: torch.device) -> Tensor:
        position = {index: place for place, index in enumerate(self.indices)}
        chosen = torch.tensor([position[index] for index in batch.indices], device="cpu")
        return chosen.to(device, non_blocking=True)

    def results(self) -> dict[int, Tensor]:
        """The outputs, once filled, each in its gradients' own form."""
        return {**self._results, **{index: finish() for index, finish in self._finishers.items()}}


def is_ordinary(gradient: Tensor) -> bool:
    """The quick check that spares nearly every gradient a look by `in_layout_of`."""
    return (
        gradient.layout is torch.strided
        and gradient.is_contiguous()
        and not (gradient.requires_grad or gradient.is_conj() or gradient.is_neg())
    )


def _empty_like(model: Tensor) -> Tensor:
    """For a contiguous model. NumPy asks for huge pages, whose first touch is far cheaper."""
    size = model.numel() * model.element_size()
    if size < 2**22 or not is_cpu(model) or type(model) is not Tensor:
        return torch.empty_like(model)
    return torch.from_numpy(np.empty(size, np.uint8)).view(model.dtype).view(model.shape)


def _is_plain(column: Sequence[Tensor | None]) -> bool:
    dtype = None if column[0] is None else column[0].dtype
    for each in column:
        if each is None or each.is_sparse or each.dtype is not dtype or not each.is_contiguous():
            return False
    return dtype is not None and not dtype.is_complex


def _make_plain(column: Sequence[Tensor | None], *, by_row: bool, in_place: bool) -> Plain:
    """The dense gradients of a column must have equal strides and no gaps. None counts as zero."""
    present = [gradient for gradient in column if gradient is not None]
    dtypes = {gradient.dtype for gradient in present}
    if len(dtypes) > 1:
        raise ValueError(f"Expected one dtype for a parameter's gradients, found {dtypes}.")
    if all(gradient.is_sparse for gradient in present):
        return _from_sparse(column, by_row)
    model = next(gradient for gradient in present if not gradient.is_sparse)
    dense = [torch.zeros_like(model) if each is None or each.is_sparse else each for each in column]
    for target, gradient in zip(dense, column):
        if gradient is not None and gradient.is_sparse:
            target.add_(gradient)
    result = dense[0] if in_place else torch.empty_like(model)
    if by_row and model.stride(0) * len(model) != model.numel():
        inputs, output, finish = _make_plain(
            [each.clone(memory_format=torch.contiguous_format) for each in dense],
            by_row=False,
            in_place=True,
        )
        return inputs, output, lambda: result.copy_(finish())
    return [_in_memory_order(each) for each in dense], _in_memory_order(result), lambda: result


def _in_memory_order(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.is_contiguous():
        return tensor
    rows = len(tensor)
    return tensor.as_strided((rows, tensor.numel() // rows), (tensor.numel() // rows, 1))


def _from_sparse(column: Sequence[Tensor | None], by_row: bool) -> Plain:
    """Works on the union of the groups' indices, which is also where the result is defined."""
    coalesced = [None if gradient is None else gradient.coalesce() for gradient in column]
    present = [gradient for gradient in coalesced if gradient is not None]
    model, depth = present[0], present[0].sparse_dim()
    if any(gradient.sparse_dim() != depth for gradient in present):
        raise ValueError("The groups' sparse gradients differ in their sparse dimensions.")
    keys = [_flat_indices(gradient) for gradient in present]
    union, positions = torch.cat(keys).unique(return_inverse=True)
    indices = model.indices().new_empty((depth, len(union)))
    indices[:, positions] = torch.cat([gradient.indices() for gradient in present], 1)
    # Rows must line up with the other tensors' rows, so there they keep their places.
    slots = model.shape[:depth].numel() if by_row else len(union)
    places = iter(keys if by_row else positions.split([len(key) for key in keys]))
    dense = [model.values().new_zeros((slots, *model.shape[depth:])) for _ in coalesced]
    for target, gradient in zip(dense, coalesced):
        if gradient is not None:
            target[next(places)] = gradient.values()

    def finish() -> Tensor:
        values = dense[0][union] if by_row else dense[0]
        return coalesced_tensor(indices, values, model.shape)

    inputs = [_in_memory_order(each.view(model.shape) if by_row else each) for each in dense]
    return inputs, inputs[0], finish


def _flat_indices(gradient: Tensor) -> Tensor:
    flat, *others = gradient.indices().unbind()
    for size, index in zip(gradient.shape[1:], others):
        flat = flat * size + index
    return flat


def in_layout_of(model: Tensor, gradient: Tensor) -> Tensor:
    """`gradient` itself if it is laid out as autograd lays out `model`'s, else such a copy."""
    if gradient.is_sparse:
        return gradient.detach()
    if gradient.layout != torch.strided:
        raise ValueError(f"Expected a dense or COO gradient, found layout {gradient.layout}.")
    strides = torch.empty_like(model, device="meta").stride()
    ordinary = not (gradient.requires_grad or gradient.is_conj() or gradient.is_neg())
    if ordinary and gradient.stride() == strides:
        return gradient
    copy = gradient.new_empty_strided(gradient.shape, strides)
    return copy.copy_(gradient.detach())


def holds_something(gradient: Tensor | None) -> bool:
    if gradient is None:
        return False
    values = stored_values(gradient)
    # A few rows nearly always settle it.
    sample = values[:: max(1, len(values) // 64)] if values.dim() else values
    return bool(sample.count_nonzero() or values.count_nonzero())
