"""The course of a round: set earlier gradient aside, collect each turn's, and fill `.grad`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsurgery.collector import Collector
from gradsurgery.diagnostics import RoundDiagnostics
from gradsurgery.distributed import Distribution, Ranks
from gradsurgery.inner import InnerOptimizers
from gradsurgery.layout import add_into
from gradsurgery.participation import check_group_count
from gradsurgery.reconciliation import Gradients, Reconciliation, tensors_with_rows
from gradsurgery.rules import LinearRule, Round, Rule, Scope
from gradsurgery.running_sum import RunningSum


@dataclasses.dataclass
class Ledger:
    """Each group's gradients so far. It outlives a round only if that round is deferred."""

    parameters: list[Tensor]
    gradients: dict[Hashable, list[Tensor | None]] = dataclasses.field(default_factory=dict)
    losses: dict[Hashable, Tensor | float] = dataclasses.field(default_factory=dict)

    def add(self, name: Hashable, gradients: list[Tensor | None]) -> None:
        held = self.gradients.get(name)
        self.gradients[name] = gradients if held is None else list(map(add_into, held, gradients))

    def follow(self, parameters: list[Tensor]) -> None:
        """Keep what belongs to these parameters. As with `.grad`, a replaced one starts empty."""
        before = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        places = [before.get(id(parameter)) for parameter in parameters]
        for name, held in self.gradients.items():
            self.gradients[name] = [None if place is None else held[place] for place in places]
        self.parameters = parameters

    def check_fit(self) -> None:
        """The fused kernels trust the sizes, and `parameter.data = ...` can change them."""
        for held in self.gradients.values():
            for parameter, gradient in zip(self.parameters, held, strict=True):
                if gradient is not None and gradient.shape != parameter.shape:
                    raise RuntimeError(_PARAMETERS_CHANGED)


_PARAMETERS_CHANGED = (
    "The optimizer's parameters changed in the middle of a round. Densify, prune or add "
    "parameters after the loop over grouped()."
)


@dataclasses.dataclass
class Settings:
    """How a round is to be reconciled."""

    inner: InnerOptimizers
    rule: Rule
    scope: Scope
    excluded: set[Hashable]
    per_row: set[Hashable]
    scaler: Any

    def loss_scale(self) -> Tensor | None:
        if self.scaler is None or not self.scaler.is_enabled():
            return None
        scale: Tensor = self.scaler.scale(torch.ones((), device=self.inner.parameters()[0].device))
        return scale

    def row_indices(self, parameters: Sequence[Tensor], excluded: Sequence[int]) -> list[int]:
        if self.scope != "row":
            return []
        if not self.per_row:
            return tensors_with_rows(
                parameters, [i for i in range(len(parameters)) if i not in excluded]
            )
        indices = self.inner.indices_of(self.per_row)
        if len(sizes := {parameters[index].shape[:1] for index in indices}) > 1 or () in sizes:
            found = [tuple(parameters[index].shape) for index in indices]
            raise ValueError(f"per_row: expected tensors of one leading size, found {found}.")
        return indices


class OpenRound:
    """A round from its first turn to its end."""

    def __init__(
        self,
        settings: Settings,
        ledger: Ledger | None,
        collector: Collector,
        distribution: Distribution,
        *,
        defer: bool,
        diagnose: bool,
    ) -> None:
        self.settings, self.collector = settings, collector
        self.defer, self.diagnose = defer, diagnose
        self.parameters = settings.inner.parameters()
        self.excluded = settings.inner.indices_of(settings.excluded)
        self.per_row = settings.row_indices(self.parameters, self.excluded)
        self.ledger = ledger or Ledger(self.parameters)
        self.ledger.follow(self.parameters)
        self.turn: Hashable = None
        self.any_gradient = False
        self.diagnostics: RoundDiagnostics | None = None
        self.cleanup = contextlib.ExitStack()
        rule = settings.rule
        topology = distribution.topology(
            self.parameters, needs_whole=not isinstance(rule, LinearRule)
        )
        ranks = self.ranks = topology and Ranks(topology, self.parameters, self.per_row)
        if ranks is not None:
            ranks.take_over_from_ddp(self.cleanup)
        self.earlier = collector.take(self.parameters, keep=True)
        self.total: RunningSum | None = None
        if isinstance(rule, LinearRule) and not (ledger or defer or diagnose or ranks):
            self.total = self._running_sum(rule)

    def _running_sum(self, rule: LinearRule) -> RunningSum:
        start: list[Tensor | None] = [None] * len(self.parameters)
        if rule.factor(2) == 1:
            # Plain accumulation adds to what was there, and the order decides the rounding.
            start, self.earlier = self.earlier, start
        return RunningSum(start, rule)

    def end_turn(self, *, completed: bool) -> None:
        keep = self.defer or self.ranks is not None
        gradients = self.collector.take(self.parameters, keep=keep)
        reached = any(gradient is not None for gradient in gradients)
        self.any_gradient |= reached
        if self.total is not None and reached:
            self.collector.check_untouched(so_far=True)
            self.total.add(gradients)
            self.collector.note_writes()
            gradients = []
        if reached or completed:
            self.ledger.add(self.turn, [] if self.total is not None else gradients)

    def close(self) -> None:
        """Make `.grad` final. If that fails, it holds what it held before the round."""
        results: Gradients = [None] * len(self.parameters)
        try:
            self.cleanup.close()
            self.collector.check_untouched()
            now = self.settings.inner.parameters()
            if len(now) != len(self.parameters) or not all(map(operator.is_, now, self.parameters)):
                raise RuntimeError(_PARAMETERS_CHANGED)
            if self.total is not None:
                results = self.total.result(len(self.ledger.gradients) or 1, self.excluded)
            elif not self.defer:
                results = self._reconcile()
        finally:
            self.collector.release()
            for parameter, earlier, result in zip(
                self.parameters, self.earlier, results, strict=True
            ):
                final = result if earlier is None else add_into(result, earlier)
                if final is not None and final.shape == parameter.shape:
                    parameter.grad = final

    def _reconcile(self) -> Gradients:
        ledger, rule = self.ledger, self.settings.rule
        ledger.check_fit()
        if self.ranks is not None:
            setup = (
                rule.name,
                rule.options,
                self.settings.scope,
                self.excluded,
                self.per_row,
                self.diagnose,
            )
            self.ranks.average(ledger.gradients, ledger.losses, self.earlier, setup)
        if not ledger.gradients:
            return [None] * len(self.parameters)
        round = Round(list(ledger.gradients), ledger.losses, self.settings.loss_scale())
        groups = list(ledger.gradients.values())
        if isinstance(rule, LinearRule) and not self.diagnose:
            return self._add_up(rule, groups)
        check_group_count(len(groups))
        rule.begin(round)

        shared: dict[int, Gradients] = {}
        summed: dict[int, Gradients] = {}
        for index, column in enumerate(zip(*groups, strict=True)):
            if index not in self.excluded and len([1 for each in column if each is not None]) > 1:
                shared[index] = column if self.ranks is None else self.ranks.local_parts(column)
            else:
                summed[index] = column
        shards = self.ranks if self.ranks is not None and self.ranks.any_sharded else None
        per_row = () if isinstance(rule, LinearRule) else self.per_row
        work = Reconciliation(shared, round, per_row=per_row, in_place=True, shards=shards)
        labels = self.settings.inner.labels() if self.diagnose or rule.remembers_units else ()
        diagnostics = self.diagnostics = RoundDiagnostics(work, labels) if self.diagnose else None
        if isinstance(rule, LinearRule):
            results = self._add_up(rule, groups)
        else:
            reconciled = work.run(
                rule, self.settings.scope, labels, diagnostics and diagnostics.see_rows
            )
            results = [None] * len(self.parameters)
            for index, gradients in summed.items():
                results[index] = functools.reduce(add_into, gradients)
            work.commit_state(rule, [results[index] for index in summed])
            for index, result in reconciled.items():
                results[index] = result if self.ranks is None else self.ranks.whole(index, result)
        if diagnostics is not None:
            diagnostics.see_weights(rule, work)
        return results

    def _add_up(self, rule: LinearRule, groups: Sequence[Gradients]) -> list[Tensor | None]:
        total = self._running_sum(rule)
        for group in groups:
            total.add(group)
        return total.result(len(groups), self.excluded)
