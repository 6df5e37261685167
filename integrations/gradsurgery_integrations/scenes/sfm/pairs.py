"""Which photos to match. Each gets a fixed number of partners, so matching takes linear time."""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch.nn.functional import normalize

Pairs = list[tuple[int, int]]
Descriptors = Callable[[Sequence[int]], Iterable[NDArray[np.uint8]]]

_CANDIDATES = 256
_LEAST_COSINE = 0.4  # between two views' directions
# The nearest cameras match best, but those of a video are too close together to give depth.
_RANKS = (0, 1, 2, 3, 4, 5, 7, 10, 15, 23, 35, 53)
_ALL_PAIRS_UP_TO = 60
_NEXT_BY_NAME = (1, 2, 3, 5, 8)
_MOST_ALIKE = 25
_WORDS = 64
_VOCABULARY_PHOTOS = 100


def pairs_by_pose(poses: NDArray[np.float64]) -> Pairs:
    """Cameras that stand close together and face a similar way."""
    positions, forward = poses[:, :3, 3], poses[:, :3, 2]
    distances, near = KDTree(positions).query(positions, range(1, min(len(poses), _CANDIDATES) + 1))
    pairs = []
    for index, (others, distance) in enumerate(zip(near, distances, strict=True)):
        others = others[(distance > 0) & (forward[others] @ forward[index] > _LEAST_COSINE)]
        pairs += [(index, int(others[rank])) for rank in _RANKS if rank < len(others)]
    return _unique(pairs)


def pairs_by_appearance(count: int, descriptors: Descriptors) -> Pairs:
    """Photos that follow one another or look alike; in a small capture, all pairs."""
    if count <= _ALL_PAIRS_UP_TO:
        return list(combinations(range(count), 2))
    pairs = [(i, i + step) for step in _NEXT_BY_NAME for i in range(count - step)]
    words = _vocabulary(descriptors(range(0, count, count // _VOCABULARY_PHOTOS + 1)))
    if len(words):
        summaries = torch.stack([_summary(each, words) for each in descriptors(range(count))])
        alike = [
            (rows @ summaries.T).topk(_MOST_ALIKE + 1).indices for rows in summaries.split(256)
        ]
        pairs += [(i, j) for i, row in enumerate(torch.cat(alike).tolist()) for j in row]
    return _unique(pairs)


def _vocabulary(photos: Iterable[NDArray[np.uint8]]) -> torch.Tensor:
    """Typical descriptors, by k-means."""
    sample = torch.from_numpy(np.concatenate([each[::8] for each in photos])).float()
    words = sample[:: len(sample) // _WORDS + 1].clone()
    for _ in range(10 if len(words) else 0):
        nearest = torch.cdist(sample, words).argmin(dim=1)
        counts = torch.bincount(nearest, minlength=len(words)).clamp(min=1)
        words = torch.zeros_like(words).index_add_(0, nearest, sample) / counts[:, None]
    return words


def _summary(descriptors: NDArray[np.uint8], words: torch.Tensor) -> torch.Tensor:
    """A photo's VLAD vector: by word, the direction in which its descriptors differ from it."""
    values = torch.from_numpy(descriptors).float()
    nearest = torch.cdist(values, words).argmin(dim=1)
    residuals = torch.zeros_like(words).index_add_(0, nearest, values - words[nearest])
    return normalize(normalize(residuals).flatten(), dim=0)


def _unique(pairs: Pairs) -> Pairs:
    return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})
