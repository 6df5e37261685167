"""The course of a round: set earlier gradient aside, collect each turn's, and fill `.grad`."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

from gradsurgery.collector import Collector
from gradsurgery.diagnostics import RoundDiagnostics
from gradsurgery.distributed import Distribution, Ranks
from gradsurgery.layout import Gradients, add_into
from gradsurgery.ledger import Ledger
from gradsurgery.reconciliation import Reconciliation
from gradsurgery.rules import LinearRule, Round
from gradsurgery.running_sum import RunningSum
from gradsurgery.settings import Settings


class OpenRound:
    """A round from its first turn to its end."""

    def __init__(
        self,
        settings: Settings,
        deferred: Ledger | None,
        collector: Collector,
        distribution: Distribution,
        *,
        defer: bool,
        diagnose: bool,
    ) -> None:
        self.settings, self.collector = settings, collector
        self.defer, self.diagnose = defer, diagnose
        self.parameters = settings.inner.parameters()
        self.excluded = set(settings.inner.indices_of(settings.excluded))
        self.per_row = settings.row_indices(self.parameters, self.excluded)
        self.ledger = deferred or Ledger(self.parameters)
        if deferred is not None:
            deferred.follow(self.parameters)
        self.turn: Hashable = None
        self.any_gradient = False
        self.diagnostics: RoundDiagnostics | None = None
        self.linear = settings.rule if isinstance(settings.rule, LinearRule) else None
        topology = distribution.topology(self.parameters, needs_whole=self.linear is None)
        self.ranks = None if topology is None else Ranks(topology, self.parameters, self.per_row)
        self.earlier = collector.take(self.parameters, keep=True)
        #: Set where the groups need not be kept apart, and are added up as they come.
        self.total: RunningSum | None = None
        if self.linear is not None and not (deferred or defer or diagnose or self.ranks):
            self.total = self._running_sum(self.linear)

    def _running_sum(self, rule: LinearRule) -> RunningSum:
        start: list[Tensor | None] = [None] * len(self.parameters)
        if rule.factor(2) == 1:
            # Plain accumulation adds to what was there, and the order decides the rounding.
            start, self.earlier = self.earlier, start
        return RunningSum(start, rule)

    def end_turn(self, *, completed: bool) -> None:
        """A turn that was broken off before it left anything is no group."""
        keep = self.defer or self.ranks is not None
        gradients = self.collector.take(self.parameters, keep=keep)
        reached = any(gradient is not None for gradient in gradients)
        self.any_gradient |= reached
        if not (reached or completed):
            return
        if self.total is None:
            self.ledger.add(self.turn, gradients)
        else:
            self.collector.add_to(self.total, gradients)

    def close(self) -> None:
        """Make `.grad` final. Should that be refused, the earlier gradient is still put back."""
        results: Gradients = [None] * len(self.parameters)
        try:
            if self.ranks is not None:
                self.ranks.resume_ddp()
            self.collector.check_untouched()
            self.ledger.check_fit(self.settings.inner.parameters())
            if self.total is None and not self.defer:
                results = self._reconcile()
        finally:
            self.collector.release()
            self._fill_grads(results if self.total is None else self.total.result(self.excluded))

    def _fill_grads(self, results: Gradients) -> None:
        for parameter, earlier, result in zip(self.parameters, self.earlier, results, strict=True):
            final = result if earlier is None else add_into(result, earlier)
            if final is not None and final.numel() == parameter.numel():
                parameter.grad = final

    def _reconcile(self) -> Gradients:
        ledger, settings, rule = self.ledger, self.settings, self.settings.rule
        if self.ranks is not None:
            setup = rule.name, rule.options, settings.scope, sorted(self.excluded), self.per_row
            self.ranks.average(
                ledger.gradients, ledger.losses, self.earlier, (setup, self.diagnose)
            )
        if not ledger.gradients:
            return [None] * len(self.parameters)
        round = Round(list(ledger.gradients), ledger.losses, settings.loss_scale())
        self.diagnostics = RoundDiagnostics(round) if self.diagnose else None
        work = Reconciliation(
            rule,
            settings.scope,
            round,
            in_place=True,
            per_row=() if self.linear else self.per_row,
            excluded=self.excluded,
            labels=settings.inner.labels() if self.diagnose or rule.remembers_units else (),
            ranks=self.ranks,
            diagnostics=self.diagnostics,
        )
        columns = list(zip(*ledger.gradients.values(), strict=True))
        if self.linear is None:
            return work.run(columns)
        if self.diagnose:
            work.only_measure(columns, self.linear)
        total = self._running_sum(self.linear)
        for group in ledger.gradients.values():
            total.add(group)
        return total.result(self.excluded)
