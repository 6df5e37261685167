"""The positive solution of G w = w^(−1/α), behind Nash-MTL and FairGrad."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from gradsurgery.rules._solvers.active_set import Program, minimise
from gradsurgery.rules._solvers.geometry import (
    RESOLUTION,
    Array,
    host_norms_and_cosines,
    host_times,
)

_MAX_NEWTON_STEPS = 300


def fair_weights(gram: Tensor, alpha: float) -> Tensor:
    """Weights (units, K); zero where the hull holds zero, so that there is no solution."""
    norms, cosines = host_norms_and_cosines(gram)
    shortest = minimise(Program.build(cosines, np.zeros_like(norms), np.ones_like(norms)))
    solvable = (host_times(cosines, shortest) * shortest).sum(-1) > 2 * RESOLUTION
    # In lengths y = w ‖g‖ the equation reads C y = (‖g‖^(1−α) / y)^(1/α). A common factor of
    # the norms only rescales y, so it is taken out.
    log_demand = (1 - alpha) * np.log(norms)
    common = log_demand.max(-1, keepdims=True)
    lengths = np.zeros_like(norms)
    lengths[solvable] = _newton(cosines[solvable], (log_demand - common)[solvable], alpha)
    return torch.from_numpy(lengths * np.exp(common / (1 + alpha)) / norms).to(gram.device)


def _newton(cosines: Array, log_demand: Array, alpha: float) -> Array:
    """A primal-dual interior-point method on gain = C y and gain^α y = demand.

    The demands start out equal and move to their real values as fast as the iterate can follow.
    """
    count = log_demand.shape[1]
    # A group with less demand than this has a weight that no float could show beside the others.
    log_demand = np.maximum(log_demand, -100.0 * max(1.0, alpha))
    result, unsolved = np.ones_like(log_demand), np.arange(len(log_demand))
    log_lengths, log_gains = np.zeros_like(result), np.zeros_like(result)
    diagonal = np.eye(count)
    for _ in range(_MAX_NEWTON_STEPS):
        lengths, gains = np.exp(log_lengths), np.exp(log_gains)
        gap = log_demand - alpha * log_gains - log_lengths
        pull = gap / np.maximum(1, np.abs(gap).max(-1, keepdims=True) / (1 + alpha))
        # Solved for relative changes of the lengths, with every row brought to a like size.
        row_size = lengths + gains / alpha
        system = (
            cosines * lengths[:, None] + diagonal * (gains / alpha + 1e-15 * lengths)[..., None]
        )
        right = gains * (1 + pull / alpha) - host_times(cosines, lengths)
        change = np.linalg.solve(system / row_size[..., None], (right / row_size)[..., None])[
            ..., 0
        ]
        gain_change = (pull - change) / alpha
        worst = np.minimum(change, gain_change).min(-1, keepdims=True)
        damping = 0.9 / np.maximum(0.9, -worst)
        log_lengths = log_lengths + np.log1p(damping * change)
        log_gains = log_gains + np.log1p(damping * gain_change)
        result[unsolved] = np.exp(log_lengths)
        going = np.maximum(np.abs(change), np.abs(gap)).max(-1) > 1e-8
        if not going.any():
            break
        cosines, log_demand, unsolved = cosines[going], log_demand[going], unsolved[going]
        log_lengths, log_gains = log_lengths[going], log_gains[going]
    return result
