"""Gradients of any kind, presented as the real contiguous tensors that the primitives take."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

#: One gradient for each group or each parameter. None stands for zero.
Gradients = Sequence[Tensor | None]
#: Plain inputs, a plain output to fill, and a function that returns it in the gradients' form.
Plain = tuple[Sequence[Tensor], Tensor, Callable[[], Tensor]]


def is_ordinary(gradient: Tensor) -> bool:
    """The quick check that spares nearly every gradient a look by `in_layout_of`."""
    return (
        gradient.layout is torch.strided
        and gradient.is_contiguous()
        and not (gradient.requires_grad or gradient.is_conj() or gradient.is_neg())
    )


def empty_like(model: Tensor) -> Tensor:
    """For a contiguous model. NumPy asks for huge pages, whose first touch is far cheaper."""
    if model.nbytes < 2**22 or not model.is_cpu or type(model) is not Tensor:
        return torch.empty_like(model)
    return torch.from_numpy(np.empty(model.nbytes, np.uint8)).view(model.dtype).view(model.shape)


def is_plain(column: Sequence[Tensor | None]) -> bool:
    dtype = None if column[0] is None else column[0].dtype
    for each in column:
        if each is None or each.is_sparse or each.dtype is not dtype or not each.is_contiguous():
            return False
    return dtype is not None and not dtype.is_complex


def make_plain(column: Sequence[Tensor | None], *, by_row: bool, in_place: bool) -> Plain:
    """The dense gradients of a column must have equal strides and no gaps. None counts as zero."""
    present = [gradient for gradient in column if gradient is not None]
    if len(dtypes := {gradient.dtype for gradient in present}) > 1:
        raise ValueError(f"Expected one dtype for a parameter's gradients, found {dtypes}.")
    if all(gradient.is_sparse for gradient in present):
        return _from_sparse(column, by_row)
    model = next(gradient for gradient in present if not gradient.is_sparse)
    dense = [torch.zeros_like(model) if each is None or each.is_sparse else each for each in column]
    for target, gradient in zip(dense, column, strict=True):
        if gradient is not None and gradient.is_sparse:
            target.add_(gradient)
    result = dense[0] if in_place else torch.empty_like(model)
    if by_row and model.stride(0) * len(model) != model.numel():
        inputs, output, finish = make_plain(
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
    for target, gradient in zip(dense, coalesced, strict=True):
        if gradient is not None:
            target[next(places)] = gradient.values()

    def finish() -> Tensor:
        values = dense[0][union] if by_row else dense[0]
        return torch.sparse_coo_tensor(
            indices, values, model.shape, check_invariants=False, is_coalesced=True
        )

    inputs = [_in_memory_order(each.view(model.shape) if by_row else each) for each in dense]
    return inputs, inputs[0], finish


def _flat_indices(gradient: Tensor) -> Tensor:
    flat, *others = gradient.indices().unbind()
    for size, index in zip(gradient.shape[1:], others, strict=False):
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


def add_into(total: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    """The sum, written over one of the two, with None as zero."""
    if total is None or gradient is None:
        return gradient if total is None else total
    if total.is_sparse and not gradient.is_sparse:
        return gradient.add_(total)
    return total.add_(gradient)
