"""Applies a rule to a batch of units, with all-zero groups sitting out of each."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from gradsurgery.rules import CoordinateRule, GramRule, Groups, Round

MAX_GROUPS = 256


def check_group_count(count: int) -> None:
    if count > MAX_GROUPS:
        raise ValueError(f"Expected at most {MAX_GROUPS} groups in a round, found {count}.")


def unit_weights(rule: GramRule, gram: Tensor, groups: Groups) -> Tensor:
    """Weights (units, K). They are ones, a plain sum, where the rule has nothing to decide.

    That covers a unit with one group left, and one that is not finite and must stay so.
    """
    if not rule.scale_equivariant and groups.round.loss_scale is not None:
        gram = gram / groups.round.loss_scale.to(gram).square()
    taking_part = _taking_part(gram.diagonal(0, 1, 2))
    if groups.count == 2 and not rule.remembers_units:
        # Masking instead of selecting spares a GPU from reporting back to the host.
        both = taking_part.all(1, keepdim=True)
        return torch.where(both, _weigh(rule, gram.where(both.unsqueeze(2), 1.0), groups), 1.0)
    if groups.unit_names and not gram.is_cpu:
        # The host must look at these few numbers anyway, and is quicker with them.
        on_host = dataclasses.replace(groups, device=torch.device("cpu"), round=_unscaled(groups))
        return unit_weights(rule, gram.cpu(), on_host).to(gram.device, non_blocking=True)
    if taking_part.all():
        return _weigh(rule, gram, groups)
    weights = gram.new_ones(gram.shape[:2])
    for units, members, subset in _by_count(gram.diagonal(0, 1, 2), groups):
        selected = gram[units[:, :, None], members[:, :, None], members[:, None, :]]
        weights[units, members] = _weigh(rule, selected, subset)
    return weights


def combined_values(
    rule: CoordinateRule, values: Tensor, squares: Tensor, groups: Groups
) -> Tensor:
    """Combine (lines, K, width), given the groups' squared norms in each line's unit."""
    taking_part = _taking_part(squares)
    if groups.count == 2:
        both = taking_part.all(1, keepdim=True)
        return torch.where(both, rule.combine(values, groups), values[:, 0] + values[:, 1])
    if taking_part.all():
        return rule.combine(values, groups)
    result = values.sum(1)
    for units, members, subset in _by_count(squares, groups):
        result[units[:, 0]] = rule.combine(values[units, members], subset)
    return result


def _unscaled(groups: Groups) -> Round:
    return dataclasses.replace(groups.round, loss_scale=None)


def _taking_part(squares: Tensor) -> Tensor:
    # x / x is one unless x is zero, infinite or NaN.
    return squares / squares == 1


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
    taking_part = _taking_part(squares)
    counts = taking_part.sum(1) * squares.isfinite().all(1)
    for count in counts.unique().tolist():
        if count >= 2:
            units = (counts == count).nonzero()
            members = taking_part[units[:, 0]].nonzero()[:, 1].view(-1, count)
            named = units[:, 0].tolist() if groups.unit_names else ()
            names = [groups.unit_names[unit] for unit in named]
            yield units, members, dataclasses.replace(groups, unit_names=names, members=members)
