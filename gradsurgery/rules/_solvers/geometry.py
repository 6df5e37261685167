"""Lengths and angles from batches of Gram matrices."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Array = npt.NDArray[np.float64]

#: The smallest squared sine that a float64 Gram matrix tells from zero, with a margin for
#: gradients that are dependent up to their float32 rounding. It is relative, never absolute.
RESOLUTION = 1e-14


def squared_norms(gram: Tensor) -> Tensor:
    return gram.diagonal(0, -2, -1)


def norms_and_cosines(gram: Tensor) -> tuple[Tensor, Tensor]:
    norms = squared_norms(gram).sqrt()
    return norms, gram / (norms.unsqueeze(-1) * norms.unsqueeze(-2))


def host_norms_and_cosines(gram: Tensor) -> tuple[Array, Array]:
    """For the iterative solvers: a NumPy call on a tiny array costs a fraction of a torch one."""
    norms, cosines = norms_and_cosines(gram)
    return norms.cpu().numpy(), cosines.cpu().numpy()


def column_sums(matrices: Tensor) -> Tensor:
    """Like `sum(-2)`, but the units stay innermost in memory, where torch vectorises over them."""
    return matrices.permute(1, 2, 0).sum(0).T


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Batched matrix-vector product, quicker than `matmul` on millions of tiny matrices."""
    return column_sums(matrices.mT * vectors.unsqueeze(-1))


def host_times(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


def spectrum(cosines: Tensor) -> tuple[Tensor, Tensor]:
    """Ascending eigenvalues, exactly zero where they are within rounding of it, and vectors."""
    # CUDA's batched decomposition is slow on tiny matrices and fails on many of them.
    values, vectors = torch.linalg.eigh(cosines.cpu())
    values = torch.threshold(values, RESOLUTION * cosines.shape[-1], 0.0)
    return values.to(cosines.device), vectors.to(cosines.device)


def solve_cosines(cosines: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The shortest least-squares solution of `cosines @ x = target`, and its squared residual."""
    values, vectors = spectrum(cosines)
    parts, in_range = times(vectors.mT, target), values > 0
    residual = parts.masked_fill(in_range, 0).square().sum(-1, keepdim=True)
    return times(vectors, torch.where(in_range, parts / values, 0.0)), residual
