"""The correction for a view that has no photo, predicted from the training cameras around it.

A prediction is the Gaussian-process estimate from the nearest cameras, by position and direction.
Each of a few settings is tried at predicting every training photo from the others, and counts by
how well it does. Borrowing nothing is one of them, and wins where exposure is unrelated to pose.
"""

from __future__ import annotations

import numpy as np

from gradsurgery_integrations.cameras.geometry.arrays import (
    Floats,
    Ints,
    distances_between,
    sample_indices,
    unit,
)

_NEIGHBOURS = 16
_MAX_TRIALS = 256  # photos to try the settings on
_TURN_COSTS = (1, 4, 16)  # a turn of one radian, in widths of a neighbourhood
_REACHES = np.array([0.5, 2, 8])  # how far exposure persists, in the same unit
_NOISES = np.array([0.003, 0.03, 0.3, 3])  # a photo's own variance over that which it shares
_TYPICAL_COLOR, _TYPICAL_CONTRAST = 0.45, 0.22


class Borrowing:
    """A predictor of corrections, from the training cameras' N x 3 x 4 poses and corrections."""

    def __init__(self, poses: Floats, corrections: Floats) -> None:
        self._corrections = corrections
        trials = sample_indices(len(poses), _MAX_TRIALS)
        self._spaces = [_PoseSpace(poses, cost, trials) for cost in _TURN_COSTS]
        misses = self._candidates(poses[trials], trials) - corrections[trials]
        errors = _visible_size(misses).mean(axis=1) + 1e-12
        # The likelihood of each setting, if its errors follow Laplace's distribution.
        likelihoods = (errors.min() / errors) ** len(trials)
        self._weights = likelihoods / likelihoods.sum()

    def correction_at(self, pose: Floats) -> Floats:
        return np.tensordot(self._weights, self._candidates(pose[None])[:, 0], 1)

    def _candidates(self, poses: Floats, left_out: Ints | None = None) -> Floats:
        """The corrections that each setting predicts, as settings x poses x 2 x 3."""
        found = [np.zeros((1, len(poses), 2, 3))]
        for space in self._spaces:
            nearest, weights = space.kriging_weights(poses, left_out)
            found.append(np.einsum("spn,pnij->spij", weights, self._corrections[nearest]))
        return np.concatenate(found)


class _PoseSpace:
    """Cameras as points, in which a turn counts as some distance. Free of the world's unit."""

    def __init__(self, poses: Floats, turn_cost: float, trials: Ints) -> None:
        self._count = min(_NEIGHBOURS, len(poses) - 1)
        self._turn = turn_cost * self._neighbourhood(poses[:, :, 3], trials)
        self._points = self._embedded(poses)
        self._width = self._neighbourhood(self._points, trials)

    def _embedded(self, poses: Floats) -> Floats:
        return np.concatenate([poses[:, :, 3], self._turn * unit(poses[:, :, 2])], axis=1)

    def _neighbourhood(self, points: Floats, trials: Ints) -> float:
        distances = np.partition(distances_between(points[trials], points), self._count, axis=1)
        return float(np.median(distances[:, self._count])) or 1.0

    def kriging_weights(self, poses: Floats, left_out: Ints | None) -> tuple[Ints, Floats]:
        """Each pose's nearest cameras, and their weights as settings x poses x cameras."""
        distances = distances_between(self._embedded(poses), self._points)
        if left_out is not None:
            distances[np.arange(len(poses)), left_out] = np.inf
        nearest = distances.argsort(axis=1, kind="stable")[:, : self._count]
        around = self._points[nearest]
        among = np.linalg.norm(around[:, :, None] - around[:, None], axis=3)
        towards = np.take_along_axis(distances, nearest, axis=1)[..., None]
        reaches = self._width * _REACHES.reshape(-1, 1, 1, 1, 1)
        noises = _NOISES.reshape(-1, 1, 1, 1) * np.eye(self._count)
        weights = np.linalg.solve(np.exp(-among / reaches) + noises, np.exp(-towards / reaches))
        return nearest, weights.reshape(-1, *nearest.shape)


def _visible_size(corrections: Floats) -> Floats:
    """How much each correction changes a typical image, as a root mean square."""
    log_gain, offset = corrections[..., 0, :], corrections[..., 1, :]
    squares = (_TYPICAL_COLOR * log_gain + offset) ** 2 + (_TYPICAL_CONTRAST * log_gain) ** 2
    sizes: Floats = np.sqrt(squares.mean(axis=-1))
    return sizes
