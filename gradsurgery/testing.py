"""The contract that every rule keeps, as checks that run on your own rule too."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsurgery._engine.reconcile import reconcile
from gradsurgery.rules import LossRule, RandomRule, Rule, make_rule
from gradsurgery.rules.base import Promise

_TOLERANCE = 1e-8


def check_rule(rule: str | Rule, **options: Any) -> None:
    """Raise AssertionError unless a rule keeps the contract and its own `promises`.

    >>> check_rule("cagrad", c=0.3)
    """
    instance = make_rule(rule, **options)
    for count, spread in itertools.product((2, 3, 6), (1.0, 1e3)):
        for rank in sorted({2, count}):
            check_on(instance, sample_gradients(count, rank, spread, seed=count + rank))


def sample_gradients(count: int, rank: int, spread: float = 1.0, seed: int = 0) -> Tensor:
    """Float64 gradients of a set rank, whose lengths lie within a factor `spread` of each other."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float64)

    gradients = normal(count, rank) @ normal(rank, 2 * rank + 4)
    lengths = spread ** torch.rand(count, 1, generator=generator, dtype=torch.float64)
    scaled: Tensor = gradients / gradients.norm(dim=1, keepdim=True) * lengths
    return scaled


def check_on(rule: Rule, gradients: Tensor) -> None:
    """Check one float64 matrix of gradients, of an even width and without zero rows."""
    trial = _Trial(rule, gradients)
    checks: list[Callable[[_Trial], None]] = [_is_pure, _passes_non_finite_on, _scopes_agree]
    if not isinstance(rule, LossRule) or rule.skips_zero_groups:
        checks.append(_zero_groups_sit_out)
    checks += [check for promise, check in _PROMISES.items() if rule.keeps(promise)]
    for check in checks:
        check(trial)


class _Trial:
    def __init__(self, rule: Rule, gradients: Tensor) -> None:
        self.rule, self.gradients = rule, gradients
        self.size = float(gradients.norm(dim=1).max())

    def run(self, gradients: Any, scope: str | None = None, rule: Rule | None = None) -> Any:
        """On a fresh copy of the rule, so that every run has the same state and draws."""
        losses = [1.0] * len(gradients)
        return reconcile(gradients, rule or copy.deepcopy(self.rule), scope, losses=losses)

    def expect(self, holds: object, failure: str) -> None:
        if not holds:
            name = self.rule.name or type(self.rule).__name__
            raise AssertionError(f"The rule {name!r} {failure}, on\n{self.gradients}")

    def expect_close(self, found: Tensor, expected: Tensor, failure: str) -> None:
        allowed = _TOLERANCE * float(expected.norm()) + 1e-3 * _TOLERANCE * self.size
        self.expect((found - expected).norm() <= allowed, f"{failure}: {found} for {expected}")


def _is_pure(trial: _Trial) -> None:
    given, random_state = trial.gradients.clone(), torch.get_rng_state()
    result = trial.run(given)
    trial.expect(result.isfinite().all(), "gives a result that is not finite")
    trial.expect(torch.equal(given, trial.gradients), "changes its input")
    trial.expect(torch.equal(random_state, torch.get_rng_state()), "uses the global generator")
    trial.expect(torch.equal(result, trial.run(given)), "is not reproducible")


def _passes_non_finite_on(trial: _Trial) -> None:
    for value in (math.inf, math.nan):
        gradients, rule = trial.gradients.clone(), copy.deepcopy(trial.rule)
        gradients[-1, 0] = value
        trial.expect(not trial.run(gradients, rule=rule).isfinite().all(), f"hides {value}")
        trial.expect(rule.state == trial.rule.state, f"changes its state on {value}")


def _scopes_agree(trial: _Trial) -> None:
    """However a unit is cut out of the tensors, it gets the same answer."""
    if isinstance(trial.rule, RandomRule) or "global" not in trial.rule.scopes:
        return
    halves = trial.gradients.chunk(2, dim=1)
    tensors = list(zip(*halves))
    whole = trial.run(trial.gradients, "global")
    trial.expect_close(torch.cat(trial.run(tensors, "global")), whole, "differs across tensors")
    apart = torch.cat([trial.run(half, "global") for half in halves])
    if "tensor" in trial.rule.scopes:
        trial.expect_close(torch.cat(trial.run(tensors, "tensor")), apart, "differs per tensor")
    if "row" in trial.rule.scopes:
        by_row = trial.run(torch.stack(halves, dim=1), "row")
        trial.expect_close(by_row.flatten(), apart, "differs per row")


def _zero_groups_sit_out(trial: _Trial) -> None:
    alone = torch.zeros_like(trial.gradients)
    alone[-1] = trial.gradients[-1]
    trial.expect(torch.equal(trial.run(alone), alone[-1]), "changes the one group that is left")
    trial.expect(not trial.run(alone * 0).any(), "makes something of all zeros")
    if trial.rule.keeps("permutation_invariant") and not isinstance(trial.rule, RandomRule):
        with_zero = torch.cat([alone[:1], trial.gradients])
        trial.expect_close(trial.run(with_zero), trial.run(trial.gradients), "counts a zero group")


def _scale_equivariant(trial: _Trial) -> None:
    for scale in (1e-30, 0.005, 1e30):
        found = trial.run(trial.gradients * scale) / scale
        trial.expect_close(found, trial.run(trial.gradients), f"does not scale by {scale}")


def _permutation_invariant(trial: _Trial) -> None:
    found = trial.run(trial.gradients.roll(1, 0))
    trial.expect_close(found, trial.run(trial.gradients), "depends on the groups' order")


def _non_conflicting(trial: _Trial) -> None:
    result = trial.run(trial.gradients)
    along = trial.gradients @ result / trial.gradients.norm(dim=1)
    allowed = 1e-2 * _TOLERANCE * max(trial.size, float(result.norm()))
    trial.expect(along.min() >= -allowed, f"conflicts with a group: {along}")


def _non_conflicting_pair(trial: _Trial) -> None:
    if len(trial.gradients) == 2:
        _non_conflicting(trial)


def _linear_when_aligned(trial: _Trial) -> None:
    aligned = trial.gradients.abs()
    expected = aligned.sum(0) if trial.rule.output_scale == "sum" else aligned.mean(0)
    trial.expect_close(trial.run(aligned), expected, "changes gradients that agree")


_PROMISES: dict[Promise, Callable[[_Trial], None]] = {
    "scale_equivariant": _scale_equivariant,
    "permutation_invariant": _permutation_invariant,
    "non_conflicting": _non_conflicting,
    "non_conflicting_pair": _non_conflicting_pair,
    "linear_when_aligned": _linear_when_aligned,
}
