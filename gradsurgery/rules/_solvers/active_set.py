"""The one quadratic program behind MGDA, CAGrad, UPGrad and DualProj.

Over unit vectors uᵢ with cosines C, it minimises ‖Σ (yᵢ + offsetᵢ) uᵢ‖ for y ≥ 0, optionally on
the plane normal·y = total. Working with unit vectors makes it blind to the gradients' lengths.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from gradsurgery.rules._solvers.geometry import Array, host_norms_and_cosines, host_times

Mask = npt.NDArray[np.bool_]

# Of the size of the cosines' own rounding error; it keeps dependent sets solvable.
_RIDGE_PER_GROUP = 4e-16
_BLOCK_PIVOTS = 8
_MANY_UNITS = 32


def segment_weights(unnormalised: Tensor) -> Tensor:
    """The point between two gradients nearest to the given mix; the middle if they coincide."""
    weights = unnormalised.clamp(min=0)
    return weights.div_(torch.add(*weights.split_with_sizes((1, 1), 1))).nan_to_num_(0.5)


def least_norm_in_hull(gram: Tensor) -> Tensor:
    """Convex weights (units, K) of the shortest mix of the gradients."""
    norms, cosines = host_norms_and_cosines(gram)
    normal = norms.min(-1, keepdims=True) / norms
    weights = minimise(Program.build(cosines, np.zeros_like(norms), normal)) * normal
    return torch.from_numpy(weights).to(gram.device)


def project_on_dual_cone(gram: Tensor, mixes: Tensor) -> Tensor:
    """Project M mixes of the gradients, given as non-negative weights (units or 1, M, K)."""
    norms, cosines = host_norms_and_cosines(gram)
    offsets = mixes.cpu().numpy() * norms[:, None]
    # A slice of the mixes at a time: all at once would take K times the Gram matrices' memory.
    stride = max(1, 2**20 // cosines.size)
    for start in range(0, offsets.shape[1], stride):
        some = offsets[:, start : start + stride]
        units, rows = (some @ cosines < 0).any(-1).nonzero()
        if len(units):
            some[units, rows] += minimise(Program.build(cosines[units], some[units, rows]))
    return torch.from_numpy(offsets / norms[:, None]).to(gram.device)


def project_each(gram: Tensor) -> Tensor:
    """Weights (units, K, K) whose row i makes up gradient i's projection on the dual cone."""
    count = gram.shape[1]
    if count == 3 and len(gram) < _MANY_UNITS:
        solved = [_project_three(each) for each in gram.tolist()]
        if not any(unsure for _, unsure in solved):
            return gram.new_tensor([rows for rows, _ in solved])
    identity = torch.eye(count, dtype=gram.dtype, device=gram.device)[None]
    if count != 3 or len(gram) < _MANY_UNITS:
        return project_on_dual_cone(gram, identity)
    rows, unsure = _project_three(gram.permute(1, 2, 0))
    weights = torch.stack([torch.stack(row) for row in rows]).permute(2, 0, 1)
    if unsure.any():
        weights[unsure] = project_on_dual_cone(gram[unsure], identity)
    return weights


def _project_three(gram: Any) -> tuple[list[list[Any]], Any]:
    """The closed form, and whether two gradients are too nearly parallel for it.

    The entries of the 3 x 3 `gram` are numbers, or tensors with one for each unit.
    """
    norms = [gram[i][i] ** 0.5 for i in range(3)]
    # Each cosine goes by the group that is not in it.
    cosines = [gram[i - 1][i - 2] / (norms[i - 1] * norms[i - 2]) for i in range(3)]
    sines = [abs(1 - cosine * cosine) + 1e-300 for cosine in cosines]
    weights = [[norm / norm] * 3 for norm in norms]
    for i in range(3):
        for j, k in ((i - 1, i - 2), (i - 2, i - 1)):
            other = _positive((cosines[i] * cosines[k] - cosines[j]) / sines[i])
            # Given the other's share at the optimum, this one's follows from its own constraint.
            weights[i][j] = _positive(-cosines[k] - cosines[i] * other) * norms[i] / norms[j]
    return weights, (sines[0] < 1e-4) | (sines[1] < 1e-4) | (sines[2] < 1e-4)


def _positive(value: Any) -> Any:
    return value.clamp_(min=0) if isinstance(value, Tensor) else max(value, 0.0)


@dataclass
class Program:
    """A batch of programs, as their optimality systems with the plane in the last row."""

    matrix: Array
    right: Array
    offset_size: Array
    on_plane: bool

    @staticmethod
    def build(
        cosines: Array, offset: Array, normal: Array | None = None, total: Array | float = 1.0
    ) -> Program:
        batch, count = offset.shape
        matrix, right = np.zeros((batch, count + 1, count + 1)), np.zeros((batch, count + 1))
        matrix[:, :count, :count] = cosines + _RIDGE_PER_GROUP * count * np.eye(count)
        right[:, :count] = -host_times(cosines, offset)
        if normal is None:
            matrix[:, count, count] = 1
        else:
            matrix[:, count, :count] = matrix[:, :count, count] = normal
            right[:, count] = total
        return Program(matrix, right, offset.sum(-1, keepdims=True), normal is not None)

    def take(self, index: Mask) -> Program:
        return Program(
            self.matrix[index], self.right[index], self.offset_size[index], self.on_plane
        )

    def solve_face(self, free: Mask, right: Array | None = None) -> Array:
        """The minimiser with all but the free variables at zero, then the plane's multiplier."""
        used: Mask = np.ones_like(self.right, dtype=bool)
        used[:, :-1] = free
        both = used[:, :, None] & used[:, None, :]
        system = np.where(both, self.matrix, np.eye(free.shape[1] + 1))
        right = (self.right if right is None else right) * used
        return np.asarray(np.linalg.solve(system, right[..., None])[..., 0])

    def descent(self, solution: Array) -> Array:
        """How steeply the objective falls as each variable grows, beyond rounding error."""
        size = np.abs(solution[:, :-1]).sum(-1, keepdims=True) + self.offset_size
        return np.asarray((self.right - host_times(self.matrix, solution))[:, :-1] - 2e-15 * size)


def minimise(program: Program, guess: Mask | None = None) -> Array:
    """The exact minimisers. `guess` marks the variables expected to be positive."""
    result = np.zeros_like(program.right[:, :-1])
    unsolved = np.arange(len(result))
    if guess is None:
        guess = np.ones(result.shape, bool) if program.on_plane else program.right[:, :-1] > 0
    free = guess
    # Swapping all the wrong variables at once nearly always ends in a few steps, but can cycle.
    for _ in range(_BLOCK_PIVOTS):
        solution = program.solve_face(free)
        wrong = np.where(free, solution[:, :-1] < 0, program.descent(solution) > 0)
        result[unsolved] = solution[:, :-1]
        again = np.asarray(wrong.any(-1))
        if not again.any():
            return result
        free = free ^ wrong
        if not again.all():
            program, free, unsolved = program.take(again), free[again], unsolved[again]
    result[unsolved] = _minimise_by_descent(program)
    return result


def _minimise_by_descent(program: Program) -> Array:
    """Lawson and Hanson's method: one variable at a time, always feasible, never uphill."""
    result = np.zeros_like(program.right[:, :-1])
    unsolved = rows = np.arange(len(result))
    if program.on_plane:
        normal = program.matrix[:, -1, :-1]
        result[rows, normal.argmax(-1)] = program.right[:, -1] / normal.max(-1)
    point, free = result.copy(), result > 0
    for _ in range(20 * result.shape[1]):
        rows = np.arange(len(point))
        solution = program.solve_face(free)
        target = solution[:, :-1]
        blocking = free & (target < 0)
        room = np.divide(point, point - target, out=np.ones_like(point), where=blocking)
        step, blocked = room.min(-1, keepdims=True), np.asarray(blocking.any(-1))
        point = np.where(blocked[:, None], np.maximum(point + step * (target - point), 0), target)
        leaving = blocking & (room <= step)
        point[leaving] = 0
        descent = np.where(free, 0, program.descent(solution))
        entering = ~blocked & (descent.max(-1) > 0)
        free = free & ~leaving
        free[rows, descent.argmax(-1)] |= entering
        result[unsolved] = point
        # A step of zero means that the variable just freed looked useful only through rounding.
        again = entering | (blocked & (step[:, 0] > 0))
        if not again.any():
            break
        program, point, free = program.take(again), point[again], free[again]
        unsolved = unsolved[again]
    return result
