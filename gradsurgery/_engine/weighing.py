"""A rule applied to a batch of units, with all-zero groups sitting out of each."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gradsurgery._torch_compat import is_cpu
from gradsurgery.rules import CoordinateRule, GramRule, Groups

MAX_GROUPS = 256


def check_group_count(count: int) -> None:
    if count > MAX_GROUPS:
        raise ValueError(f"Expected at most {MAX_GROUPS} groups in a round, found {count}.")


def unit_weights(rule: GramRule, gram: Tensor, groups: Groups) -> Tensor:
    """Weights (units, K). They are ones, a plain sum, where the rule has nothing to decide.

    That covers a unit with one group left, and one that is not finite and must stay so.
    """
    if not rule.keeps("scale_equivariant") and groups.round.loss_scale is not None:
        gram = gram / groups.round.loss_scale.to(gram).square()
    maskable = groups.count == 2 and rule.keeps("sync_free_pair")
    device = gram.device
    if groups.unit_names and not (maskable or is_cpu(gram)):
        # The host must look at these few numbers anyway, and is quicker with them.
        gram, groups = gram.cpu(), dataclasses.replace(groups, device=torch.device("cpu"))
    squares = gram.diagonal(0, 1, 2)
    if (is_cpu(gram) or not maskable) and _all_take_part(squares):
        weights = _weigh(rule, gram, groups)
    elif maskable:
        # Masking instead of selecting spares a GPU from reporting back to the host. NaN is the
        # mask because torch's boolean ops are slow on a CPU.
        first, second = _one_or_nan(squares).split_with_sizes((1, 1), 1)
        weights = _weigh(rule, gram, groups) * (first * second)
        weights.nan_to_num_(1.0, math.inf, -math.inf)
    else:
        weights = _weigh_who_takes_part(rule, gram, squares, groups)
    return weights if gram.device == device else weights.to(device, non_blocking=True)


def _weigh_who_takes_part(rule: GramRule, gram: Tensor, squares: Tensor, groups: Groups) -> Tensor:
    weights = gram.new_ones(gram.shape[:2])
    for units, members, subset in _by_count(squares, groups):
        selected = gram[units[:, :, None], members[:, :, None], members[:, None, :]]
        weights[units, members] = _weigh(rule, selected, subset)
    return weights


def combined_values(
    rule: CoordinateRule, values: Tensor, squares: Tensor, groups: Groups
) -> Tensor:
    """Combine (lines, K, width), given the groups' squared norms in each line's unit."""
    if groups.count == 2 and rule.keeps("sync_free_pair") and not is_cpu(values):
        both = _one_or_nan(squares).prod(1, keepdim=True) == 1
        return torch.where(both, rule.combine(values, groups), values.sum(1))
    if _all_take_part(squares):
        return rule.combine(values, groups)
    result = values.sum(1)
    for units, members, subset in _by_count(squares, groups):
        result[units[:, 0]] = rule.combine(values[units, members], subset)
    return result


def shared_columns(gram: Tensor) -> Tensor | None:
    """Which columns at least two groups reach. None if it is known, without a wait, that all do."""
    squares = gram.diagonal(0, 1, 2)
    return None if is_cpu(gram) and _all_take_part(squares) else (squares != 0).sum(1) > 1


def _one_or_nan(squares: Tensor) -> Tensor:
    """x / x is one unless x is zero, infinite or NaN."""
    return squares / squares


def _all_take_part(squares: Tensor) -> bool:
    if not is_cpu(squares):
        return _one_or_nan(squares).sum().item() > 0
    values = squares.numpy()
    if values.size <= 64:
        return all(0 < value < math.inf for value in values.ravel().tolist())
    return bool(values.min() > 0 and values.max() < math.inf)


def _weigh(rule: GramRule, gram: Tensor, groups: Groups) -> Tensor:
    weights = rule.weigh(gram, groups)
    if not isinstance(weights, Tensor) or weights.shape != gram.shape[:2]:
        found = tuple(weights.shape) if isinstance(weights, Tensor) else weights
        raise ValueError(
            f"Expected the rule {rule.name!r} to give weights of shape {tuple(gram.shape[:2])}, "
            f"found {found}."
        )
    return weights if weights.dtype == gram.dtype else weights.to(gram.dtype)


def _by_count(squares: Tensor, groups: Groups) -> Iterator[tuple[Tensor, Tensor, Groups]]:
    """The finite units (n, 1) and their members (n, k), for each number k of at least two."""
    taking_part = squares > 0
    counts = taking_part.sum(1) * squares.isfinite().all(1)
    for count in counts.unique().tolist():
        if count >= 2:
            units = (counts == count).nonzero()
            members = taking_part[units[:, 0]].nonzero()[:, 1].view(-1, count)
            named = units[:, 0].tolist() if groups.unit_names else ()
            names = [groups.unit_names[unit] for unit in named]
            yield units, members, dataclasses.replace(groups, unit_names=names, members=members)
