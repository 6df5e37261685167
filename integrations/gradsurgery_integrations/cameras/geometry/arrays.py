"""Array conversion and the small robust statistics that the package shares."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Floats = NDArray[np.floating[Any]]
    Ints = NDArray[np.integer[Any]]
    Mask = NDArray[np.bool_]
else:  # old NumPy cannot subscript its types
    Floats = Ints = Mask = np.ndarray


def as_floats(values: Any, what: str) -> Floats:
    """A float64 array from an array, a tensor on any device, or a list of either."""
    if isinstance(values, (list, tuple)):
        values = [_off_device(value) for value in values]
    try:
        return np.asarray(_off_device(values), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be numbers in a regular array: {error}") from None


def _off_device(value: Any) -> Any:
    return value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else value


def sample_indices(count: int, at_most: int) -> Ints:
    """A fixed random subset. A stride would keep one camera of a rig and drop the rest."""
    if count <= at_most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, at_most, replace=False))


def spread(values: Floats) -> float:
    """The standard deviation that the median absolute deviation implies."""
    return float(1.4826 * np.median(np.abs(values - np.median(values))))


def unit(vectors: Floats) -> Floats:
    """Vectors scaled to length one along the last axis; zero stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    scaled: Floats = vectors / np.where(lengths > 0, lengths, 1)
    return scaled


def distances_between(a: Floats, b: Floats) -> Floats:
    """The (len(a), len(b)) Euclidean distances."""
    squares = sum((a[:, None, axis] - b[None, :, axis]) ** 2 for axis in range(a.shape[1]))
    distances: Floats = np.sqrt(squares)
    return distances


def blocks(count: int, size: int = 256) -> list[slice]:
    """Slices that cover `count` rows, so that pairwise work stays in the cache."""
    return [slice(start, start + size) for start in range(0, count, size)]


def nearest(queries: Floats, anchors: Floats) -> Ints:
    """For each query, the index of the nearest anchor."""
    half_squares = (anchors**2).sum(axis=1) / 2
    return np.concatenate(
        [(queries[rows] @ anchors.T - half_squares).argmax(axis=1) for rows in blocks(len(queries))]
    )


def neighbours(positions: Floats, count: int) -> Ints:
    """For each position, the indices of the `count` nearest others, nearest first."""
    distances = distances_between(positions, positions)
    np.fill_diagonal(distances, np.inf)
    return distances.argsort(axis=1, kind="stable")[:, : min(count, len(positions) - 1)]
