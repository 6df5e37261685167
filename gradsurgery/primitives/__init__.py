"""The only code that reads or writes whole gradients: Gram matrices and weighted sums."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsurgery.primitives.base import Column, Primitives
from gradsurgery.primitives.torch_ops import TorchPrimitives

__all__ = ["Column", "Primitives", "primitives_for"]

_FUSED = {
    "cpu": ("numba_ops", "NumbaPrimitives", (torch.float32, torch.float64)),
    "cuda": (
        "triton_ops",
        "TritonPrimitives",
        (torch.float16, torch.bfloat16, torch.float32, torch.float64),
    ),
}


def primitives_for(columns: Sequence[Column], outputs: Sequence[Tensor]) -> Primitives:
    """The quickest implementation at hand for these tensors, all of one device and dtype."""
    sample = outputs[0]
    kernels = os.environ.get("GRADSURGERY_KERNELS", "fused")
    return _implementation(sample.device, sample.dtype, type(sample), kernels)(columns, outputs)


@functools.cache
def _implementation(
    device: torch.device, dtype: torch.dtype, tensor_type: type, kernels: str
) -> type[Primitives]:
    if kernels not in ("fused", "torch"):
        raise ValueError(f"Expected GRADSURGERY_KERNELS to be fused or torch, found {kernels!r}.")
    # Fused kernels work on addresses, which a tensor subclass may not have.
    if kernels == "torch" or tensor_type is not Tensor or device.type not in _FUSED:
        return TorchPrimitives
    module, name, dtypes = _FUSED[device.type]
    try:
        fused: type[Primitives] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except ImportError:
        return TorchPrimitives
    return fused if dtype in dtypes and fused.runs_on(device) else TorchPrimitives
