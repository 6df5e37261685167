"""The course of a round: set earlier gradient aside, collect each turn's, and fill `.grad`."""

from __future__ import annotations

import dataclasses
from typing import Any, Container, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from gradsurgery._distributed.placement import Distribution
from gradsurgery._distributed.ranks import Ranks
from gradsurgery._engine.batches import Gradients
from gradsurgery._engine.diagnostics import RoundDiagnostics
from gradsurgery._engine.reconciliation import Reconciliation, tensors_with_rows, weighs_losses
from gradsurgery._engine.running_sum import RunningSum, scale_in_place
from gradsurgery._wrapper.held import (
    Held,
    Table,
    add_tables,
    put_gradients,
    take_gradients,
    without_marks,
)
from gradsurgery._wrapper.inner import InnerOptimizers
from gradsurgery._wrapper.refresh import Refresh, Reused
from gradsurgery.rules import LinearRule, Round, Rule, Scope
from gradsurgery.rules.weighted import Weighted


@dataclasses.dataclass
class Settings:
    """How the wrapper's rounds are reconciled."""

    inner: InnerOptimizers
    rule: Rule
    scope: Scope
    excluded: set[Hashable]
    per_row: set[Hashable]
    scaler: Any
    distribution: Distribution
    refresh: Refresh

    def loss_scale(self) -> Tensor | None:
        if self.scaler is None or not self.scaler.is_enabled():
            return None
        scale: Tensor = self.scaler.scale(torch.ones((), device=self.inner.parameters()[0].device))
        return scale

    def row_indices(self, parameters: Sequence[Tensor], excluded: Container[int]) -> list[int]:
        if self.scope != "row" or isinstance(self.rule, LinearRule):
            return []
        if not self.per_row:
            candidates = [None if i in excluded else each for i, each in enumerate(parameters)]
            return tensors_with_rows(candidates)
        indices = self.inner.indices_of(self.per_row)
        sizes = {parameters[index].shape[:1] for index in indices}
        if len(sizes) > 1 or () in sizes:
            found = [tuple(parameters[index].shape) for index in indices]
            raise ValueError(f"per_row: expected tensors of one leading size, found {found}.")
        return indices


class OpenRound:
    """A round from its start to its end. In between, `.grad` holds only the turn in hand."""

    def __init__(
        self, settings: Settings, deferred: Held | None, *, defer: bool, diagnose: bool
    ) -> None:
        self.settings, self.defer, self.diagnose = settings, defer, diagnose
        self.parameters = settings.inner.parameters()
        self.excluded = set(settings.inner.indices_of(settings.excluded))
        self.per_row = settings.row_indices(self.parameters, self.excluded)
        linear = isinstance(settings.rule, LinearRule)
        topology = settings.distribution.topology(self.parameters, needs_whole=not linear)
        self.ranks = None if topology is None else Ranks(topology, self.parameters)
        self.loss_scale = settings.loss_scale()
        #: Whether the round is all of its step, and not one of several micro-batches.
        self.is_whole = deferred is None and not defer
        self.turn: Hashable = None
        self.any_gradient = False
        self.diagnostics: RoundDiagnostics | None = None
        self.held = deferred or Held(self.parameters)
        self.earlier = take_gradients(self.parameters)
        if deferred is not None:
            deferred.stop_watching()
            without_marks(self.earlier)
        self._turns_left: int | None = None
        self._only_read: set[int] = set()
        #: Set where the groups need not be kept apart, and are added up as they come.
        self._total: RunningSum | None = None
        self._total_rule = settings.rule
        self._weights: Mapping[Hashable, float] = {}

    def rule_for(self, names: Sequence[Hashable], at: str = "") -> Rule:
        """The rule, or its stand-in between refreshes."""
        return self.settings.refresh.rule_for(self.settings.rule, names, at or self.site)

    def refreshes(self, rule: Rule) -> bool:
        """Whether the weights that this rule finds are kept for the next rounds."""
        return self.settings.refresh.every > 1 and rule is self.settings.rule

    @property
    def site(self) -> str:
        """Where the rule is applied. Weights and heads found elsewhere are of no use."""
        return f"{len(self.parameters)} parameters"

    def begin_turns(self, names: Sequence[Hashable]) -> None:
        if self.held.through_features:
            raise RuntimeError("The deferred rounds used features=, so this one must too.")
        if self.ranks is not None:
            self.ranks.check_rows(self.per_row)
            self.ranks.pause_ddp()
        self._turns_left = len(names)
        if not self.is_whole or self.diagnose or self.ranks is not None:
            return
        rule = self._total_rule = self.rule_for(names)
        start: Table = [None] * len(self.parameters)
        if isinstance(rule, LinearRule) and self.settings.refresh.every == 1:
            scaled = rule.factor(2) != 1
            if not scaled:
                # Plain accumulation adds to what was there, and the order decides the rounding.
                start, self.earlier = self.earlier, start
            self._total = RunningSum(start, self.excluded, scaled=scaled)
        elif rule is not self.settings.rule and isinstance(rule, (Reused, Weighted)):
            self._weights = dict(zip(names, Round(names).in_order(rule.weights or {})))
            summed = self.excluded | self.settings.refresh.hidden_heads.keys()
            self._total = RunningSum(start, summed, scaled=True)

    def end_turn(self, *, completed: bool) -> None:
        """A turn that was broken off before it left anything is no group."""
        assert self._turns_left is not None
        self._turns_left -= 1
        gradients = take_gradients(self.parameters, self._read_at_once())
        reached = any(gradient is not None for gradient in gradients)
        self.any_gradient |= reached
        if not (reached or completed):
            return
        if self._total is None:
            self.held.add(self.turn, gradients)
        else:
            self.held.names[self.turn] = True
            self._total.add(gradients, self._weights.get(self.turn, 1.0))

    def _read_at_once(self) -> set[int]:
        """Where the turn's gradient is only read, before the user's code runs again."""
        target = self.held.gradients.get(self.turn) if self._total is None else self._total.totals
        if target is not None:
            return _dense(target)
        if self._turns_left == 0 and self.is_whole and self.ranks is None:
            self._only_read = _dense(next(iter(self.held.gradients.values()), []))
        return self._only_read

    def close(self, *, completed: bool) -> None:
        """Make `.grad` final. Should that be refused, the earlier gradient is still put back."""
        results: Table = [None] * len(self.parameters)
        try:
            if self.ranks is not None:
                self.ranks.resume_ddp()
            if self._turns_left is not None:
                if not completed:
                    self.end_turn(completed=False)
                self.held.check_fit(self.settings.inner.parameters())
                if self._total is None and not self.defer:
                    results = self._reconcile()
                    self.finish_step()
        except BaseException:
            last = self.held.gradients.get(self.turn, [])
            for index in self._only_read:
                last[index] = None if last[index] is None else last[index].clone()  # type: ignore[union-attr]
            raise
        finally:
            if self._total is not None:
                results = self._running_result(self._total)
                self.finish_step()
            put_gradients(self.parameters, add_tables(results, self.earlier))

    def finish_step(self) -> None:
        self.settings.refresh.rounds += any(self.held.names.values())
        self.held = Held(self.parameters)

    def _running_result(self, total: RunningSum) -> Table:
        rule = self._total_rule
        count = max(sum(self.held.names.values()), 1)
        factor = rule.factor(count) if isinstance(rule, LinearRule) else 1.0
        return total.result(factor, heads_apart=isinstance(rule, Reused))

    def settle(self, added: Mapping[Hashable, Tensor | None], *, locally: bool = False) -> Round:
        """The step so far, with the losses `added`, as the rule will see it on every rank."""
        step = Held(self.parameters)  # A copy, so that a refused round leaves no trace.
        step.names, step.losses = dict(self.held.names), dict(self.held.losses)
        self.note_losses(step, added)
        names, losses = step.names, step.losses
        if self.ranks is not None and not locally:
            rule, refresh = self.settings.rule, self.settings.refresh
            setup = rule.name, rule.options, self.settings.scope, sorted(self.excluded)
            course = self.per_row, self.diagnose, refresh.every, refresh.rounds % refresh.every
            self.ranks.agree(names, losses, (setup, course))
        taking_part = [name for name, present in names.items() if present]
        return Round(taking_part, losses, self.loss_scale, list(names))

    def note_losses(self, held: Held, losses: Mapping[Hashable, Tensor | None]) -> None:
        """A loss of None is a constant one."""
        for name, loss in losses.items():
            held.names[name] = held.names.get(name, False) or loss is not None
            if loss is not None:
                held.add_loss(name, self.unscaled(loss))

    def unscaled(self, loss: Tensor) -> Tensor:
        value = loss.detach().reshape(()) if loss.dim() else loss.detach()
        return value if self.loss_scale is None else value / self.loss_scale.to(loss.device)

    def rescale_blended(self, weights: Mapping[Hashable, float]) -> None:
        """Groups that join a step late change the earlier groups' weights by a common factor."""
        used = self.held.blended_weights
        name = max(used, key=lambda name: abs(used[name]), default=None)
        if self.held.blended is not None and used.get(name):
            factor, indices = weights[name] / used[name], range(len(self.parameters))
            factors = [1.0 if index in self.excluded else factor for index in indices]
            scale_in_place(self.held.blended, factors)
            self.held.blended_weights = dict(weights)

    def _reconcile(self) -> Table:
        held, settings, empty = self.held, self.settings, [None] * len(self.parameters)
        round = self.settle({})
        if self.ranks is not None:
            self.ranks.check_synced(held.gradients.values())
        groups = [held.gradients.get(name) or list(empty) for name in round.names]
        rule = self.rule_for(round.names)
        if self.ranks is not None:
            self.ranks.average([*groups, self.earlier])
        if not groups:
            return list(empty)
        self.diagnostics = RoundDiagnostics(round) if self.diagnose else None
        work = Reconciliation(
            rule,
            settings.scope,
            round,
            in_place=True,
            per_row=self.per_row,
            excluded=self.excluded,
            param_groups=settings.inner.group_numbers() if settings.scope == "param_group" else (),
            labels=settings.inner.labels() if self.diagnose or rule.remembers_units else (),
            ranks=self.ranks,
            diagnostics=self.diagnostics,
            never_zero=held.blended is not None,
        )
        columns: list[Gradients] = list(zip(*groups))
        results = work.run(columns)
        if self.refreshes(rule):
            settings.refresh.learn(work, columns, self.site)
        if held.blended is not None:
            if weighs_losses(rule, settings.scope):
                self.rescale_blended(dict(zip(round.names, work.loss_weights)))
            if self.ranks is not None:
                self.ranks.average([held.blended], others=False)
            results = add_tables(results, held.blended)
        return results


def _dense(table: Gradients) -> set[int]:
    return {index for index, each in enumerate(table) if each is not None and not each.is_sparse}
