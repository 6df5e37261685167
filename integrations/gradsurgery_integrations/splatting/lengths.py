"""Gradients of one length, so that every view pulls on the model equally."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor


@torch.no_grad()
def to_unit_length(parameters: Iterable[Tensor]) -> None:
    """Scale the gradients of `parameters` together, in place, to a length of 1.

    A street view's gradient is several times as long as an aerial one's, and drowns it in Adam's
    moments. Call this between the backward pass and the step. Gradients that are all zero or not
    finite are left as they are.
    """
    gradients = [each.grad for each in parameters if each.grad is not None]
    if not gradients:
        return
    length = torch.stack([_length(gradient) for gradient in gradients]).norm()
    factor = (1 / length).float()
    factor = torch.where(factor.isfinite() & (factor > 0), factor, torch.ones_like(factor))
    for gradient in gradients:
        gradient.mul_(factor)


def _length(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    flat = values.reshape(-1).float()
    return flat.dot(flat).double().sqrt()
