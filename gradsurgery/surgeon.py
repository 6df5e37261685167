"""All of the wrapper's changing state, in one object that proxies of the wrapper share."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Hashable, Mapping
from typing import Any

from torch import Tensor
from torch._compile import _disable_dynamo

from gradsurgery.collector import Collector
from gradsurgery.diagnostics import RoundDiagnostics
from gradsurgery.distributed import Distribution
from gradsurgery.ledger import Ledger
from gradsurgery.participation import check_group_count
from gradsurgery.rounds import OpenRound
from gradsurgery.rules import LinearRule
from gradsurgery.settings import Settings

# The compiler must not trace the bookkeeping. Unlike `torch.compiler.disable`, this form does not
# import the compiler along with the library.
_untraced = _disable_dynamo


class Surgeon:
    """Opens and closes rounds, and knows what may happen between them."""

    def __init__(self, settings: Settings, scope: str | None, distribution: Distribution) -> None:
        self.settings, self.distribution = settings, distribution
        #: As the user gave it: None follows the rule.
        self.scope = self.first_scope = scope
        self.first_rule = settings.rule.name, settings.rule.options
        self.deferred: Ledger | None = None
        self.diagnostics: RoundDiagnostics | None = None
        self.round: OpenRound | None = None
        self._collector = Collector()
        self._has_seen_gradient = False
        self._unreported: Exception | None = None
        self._guard_inner_steps()

    def __getstate__(self) -> dict[str, Any]:
        self.check_between_rounds("Copying the optimizer")
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._guard_inner_steps()

    def _guard_inner_steps(self) -> None:
        """Old code in the loop's body calls the inner optimizer, not the wrapper."""
        reference = weakref.ref(self)

        def guard(*_: Any) -> None:
            if (surgeon := reference()) is not None:
                surgeon.check_can_step()

        for optimizer in self.settings.inner.all():
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):
                weakref.finalize(self, optimizer.register_step_pre_hook(guard).remove)

    def check_between_rounds(self, action: str) -> None:
        if self.round is not None:
            raise RuntimeError(
                f"{action} is not allowed inside the loop over grouped(): the gradients are not "
                "final until the loop ends. Move it after the loop."
            )
        if (error := self._unreported) is not None:
            self._unreported = None
            raise error

    def check_can_step(self) -> None:
        self.check_between_rounds("step()")
        if self.deferred is not None:
            raise RuntimeError(
                f"step() would miss the groups {list(self.deferred.gradients)}, which are still "
                "kept apart. End with a round without defer=True, or drop them with zero_grad()."
            )

    def record_loss(self, loss: Tensor | float) -> None:
        if self.round is None:
            raise RuntimeError("record_loss() belongs inside the loop over grouped().")
        if isinstance(loss, Tensor):
            if loss.numel() != 1:
                raise ValueError(f"Expected a scalar loss, found shape {tuple(loss.shape)}.")
            loss = loss.detach().reshape(())
        losses, name = self.round.ledger.losses, self.round.turn
        losses[name] = losses[name] + loss if name in losses else loss

    def turns(
        self, items: Mapping[Hashable, Any], *, defer: bool, diagnose: bool
    ) -> Generator[tuple[Any, Any], None, None]:
        round = self._open(len(items), defer, diagnose)
        try:
            for round.turn, item in items.items():
                yield round.turn, item
                self._end_turn(round)
        except BaseException:
            # Python closes an abandoned generator where exceptions are only printed.
            try:
                self._close(round, left_early=True)
            except Exception as error:
                self._unreported = error
            raise
        self._close(round, left_early=False)

    @_untraced
    def _open(self, count: int, defer: bool, diagnose: bool) -> OpenRound:
        self.check_between_rounds("Starting another round")
        if not isinstance(self.settings.rule, LinearRule):
            check_group_count(count)
        self.round = OpenRound(
            self.settings,
            self.deferred,
            self._collector,
            self.distribution,
            defer=defer,
            diagnose=diagnose,
        )
        return self.round

    @_untraced
    def _end_turn(self, round: OpenRound) -> None:
        round.end_turn(completed=True)

    @_untraced
    def _close(self, round: OpenRound, *, left_early: bool) -> None:
        self.round = None
        try:
            if left_early:
                round.end_turn(completed=False)
        finally:
            # Should closing be refused, the groups stay apart until zero_grad() or another round.
            self.deferred = round.ledger if round.ledger.gradients else None
            round.close()
        if not round.defer:
            self.deferred, self.diagnostics = None, round.diagnostics
        self._has_seen_gradient |= round.any_gradient
        if not (self._has_seen_gradient or left_early or round.ranks):
            raise RuntimeError(
                "The round was empty: no turn left a gradient on this optimizer's parameters. "
                "Call backward() inside the loop, on a loss that depends on them."
            )
