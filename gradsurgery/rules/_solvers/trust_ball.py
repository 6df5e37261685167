"""The step from the mean, within a ball, that most improves the smallest inner product."""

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

_MAX_SEARCH_STEPS = 100


def best_step_in_ball(gram: Tensor, share: float) -> Tensor:
    """Weights (units, K) of the best step whose length is at most `share` times the mean's.

    For each sum of its weights, the best step is the one that makes mean + step shortest. That
    step lengthens as the sum grows, so the search is for the one sum that reaches the ball's edge.
    """
    norms, cosines = host_norms_and_cosines(gram)
    norms = norms / norms.max(-1, keepdims=True)
    mean = norms / norms.shape[1]
    mean_squared = _inner(cosines, mean, mean)
    steps = np.zeros_like(norms)
    moves = (share > 0) & (mean_squared > RESOLUTION * mean.sum(-1) ** 2)
    if moves.any():
        radius = share * np.sqrt(mean_squared[moves])
        steps[moves] = _search(cosines[moves], norms[moves], mean[moves], radius)
    return torch.from_numpy(steps / norms).to(gram.device)


def _inner(cosines: Array, first: Array, second: Array) -> Array:
    inner: Array = (host_times(cosines, first) * second).sum(-1)
    return inner


def _search(cosines: Array, norms: Array, mean: Array, radius: Array) -> Array:
    result, unsolved = np.zeros_like(norms), np.arange(len(norms))
    normal = norms.min(-1, keepdims=True) / norms
    low, high = radius * normal.min(-1), np.full(len(norms), np.inf)
    total, free = radius, None
    for _ in range(_MAX_SEARCH_STEPS):
        program = Program.build(cosines, mean, normal, total)
        step = result[unsolved] = minimise(program, free)
        free = step > 0
        excess = _inner(cosines, step, step) - radius**2
        going = np.abs(excess) > 1e-15 * (step.sum(-1) ** 2 + 10 * radius**2)
        if not going.any():
            break
        low, high = np.where(excess < 0, total, low), np.where(excess < 0, high, total)

        # While the same gradients take part, the step moves along a line as the sum grows.
        unit_total = np.zeros_like(program.right)
        unit_total[:, -1] = 1
        slope = program.solve_face(free, unit_total)[:, :-1]
        slope_squared = _inner(cosines, slope, slope)
        flat = slope_squared <= RESOLUTION * np.abs(slope).sum(-1) ** 2
        with np.errstate(invalid="ignore", divide="ignore"):
            on_edge = np.sqrt(total**2 - excess / slope_squared)
        usable = ~flat & (on_edge >= low) & (on_edge < high)
        total = np.where(usable, on_edge, np.sqrt(low * np.minimum(high, 16 * low + total * 16)))
        # Flat and inside the ball: the hull holds zero, and no longer step does any better.
        going &= ~(flat & (excess < 0)) & (high > low * (1 + 1e-14))
        if not going.any():
            break
        cosines, normal, mean, free = cosines[going], normal[going], mean[going], free[going]
        radius, total, low, high = radius[going], total[going], low[going], high[going]
        unsolved = unsolved[going]
    return result
