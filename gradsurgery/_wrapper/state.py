"""All that the wrapper keeps between rounds, in one object that proxies of the wrapper share."""

from __future__ import annotations

import warnings
import weakref
from typing import Any, Generator, Hashable, Mapping

from torch import Tensor

from gradsurgery._engine.batches import holds_something
from gradsurgery._engine.diagnostics import RoundDiagnostics
from gradsurgery._engine.reconciliation import weighs_losses
from gradsurgery._engine.weighing import check_group_count
from gradsurgery._torch_compat import (
    before_step,
    inside_scaler_step,
    let_compiled_graphs_be_retained,
    untraced,
    version_of,
)
from gradsurgery._wrapper.features import backward_at_features, named_features
from gradsurgery._wrapper.held import Held
from gradsurgery._wrapper.one_pass import NamedLosses, backward_weighted
from gradsurgery._wrapper.refresh import Refresh
from gradsurgery._wrapper.round import OpenRound, Settings
from gradsurgery.rules import CoordinateRule, Rule, Scope, resolve_scope

_STEPS_BEFORE_WARNING = 20


def scope_for(rule: Rule, scope: str | None, refresh_every: int) -> Scope:
    if refresh_every == 1:
        return resolve_scope(rule, scope)
    resolved = resolve_scope(rule, scope or "global")
    if isinstance(rule, CoordinateRule):
        raise ValueError(f"refresh_every reuses weights, and the rule {rule.name!r} has none.")
    if resolved != "global":
        raise ValueError(
            f"refresh_every needs one weight per group, so scope='global'; found {scope!r}."
        )
    return resolved


class State:
    """Opens and closes rounds, and knows what may happen between them."""

    def __init__(self, settings: Settings, scope: str | None) -> None:
        self.settings = settings
        #: As the user gave it: None follows the rule.
        self.scope = self.first_scope = scope
        self.first_rule = settings.rule.name, settings.rule.options
        self.diagnostics: RoundDiagnostics | None = None
        self._round: OpenRound | None = None
        self._held: Held | None = None
        self._has_seen_gradient = self._losses_may_be_scaled = False
        self._steps_without_round: int | None = 0
        #: After a round that left nothing, each parameter with its `.grad` and that one's version.
        self._after_empty_round: list[tuple[Tensor, Tensor | None, int]] = []
        self._unreported: Exception | None = None
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        self.check_between_rounds("Copying the optimizer")
        return {**self.__dict__, "_guarded": None, "_after_empty_round": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._guarded: weakref.WeakSet[Any] = weakref.WeakSet()
        self._guard_inner_steps()
        let_compiled_graphs_be_retained()

    # Between rounds

    def _guard_inner_steps(self) -> None:
        """Old code calls the inner optimizers, not the wrapper, and may swap them for new ones."""
        for optimizer in self.settings.inner.all():
            if optimizer not in self._guarded:
                self._guarded.add(optimizer)
                before_step(optimizer, self._before_inner_step)

    def _before_inner_step(self, optimizer: Any) -> None:
        self.check_can_step()
        if self._steps_without_round is None or optimizer is not self.settings.inner.all()[0]:
            return
        self._steps_without_round += 1
        if self._steps_without_round == _STEPS_BEFORE_WARNING:
            warnings.warn(
                f"ReconciledOptimizer has stepped {_STEPS_BEFORE_WARNING} times without a round, "
                f"so the rule {self.settings.rule.name!r} has never run. Take the backward passes "
                "in its grouped() or backward().",
                stacklevel=2,
            )

    def check_between_rounds(self, action: str) -> None:
        if self._round is not None:
            raise RuntimeError(
                f"{action} is not allowed inside the loop over grouped(): the gradients are not "
                "final until the loop ends. Move it after the loop."
            )
        if self._unreported is not None:
            error, self._unreported = self._unreported, None
            raise error

    @untraced
    def check_can_step(self) -> None:
        self.check_between_rounds("step()")
        self._check_no_pass_was_missed()
        held, rule = self._still_held(), self.settings.rule
        if held is not None:
            raise RuntimeError(
                f"step() would miss the groups {list(held.names)}, which are still kept apart. "
                "End with a round without defer=True, or drop them with zero_grad()."
            )
        minds_losses = self._losses_may_be_scaled and rule.minds_scaled_losses
        needs_scale = minds_losses or not rule.keeps("scale_equivariant")
        if needs_scale and self.settings.scaler is None and inside_scaler_step():
            raise RuntimeError(
                f"The rule {rule.name!r} does not scale with its input, so it must know the loss "
                "scale. Pass scaler= to ReconciledOptimizer, or assign its `.scaler`."
            )

    def _refuse_zero_grad(self, set_to_none: bool = True) -> None:
        self.check_between_rounds("zero_grad()")

    def _check_no_pass_was_missed(self) -> None:
        before, self._after_empty_round = self._after_empty_round, []
        for parameter, gradient, version in before:
            now = parameter.grad
            changed = now is not None and (now is not gradient or version_of(now) != version)
            if changed and holds_something(now):
                raise RuntimeError(
                    "The last round was empty, and gradient arrived after it, which no rule has "
                    "seen. Call backward() inside the loop over grouped(), and do not turn that "
                    "loop into a list."
                )

    def _still_held(self) -> Held | None:
        if self._held is not None:
            self._held.follow(self.settings.inner.parameters())
            if self._held.drop_cleared():
                self._held = None
        return self._held

    def drop_held(self) -> None:
        if self._held is not None:
            self._held.stop_watching()
        self._held = None

    def choose(self, rule: Rule, scope: str | None) -> None:
        self.check_between_rounds("Changing the rule or scope")
        settings, held = self.settings, self._still_held()
        resolved = scope_for(rule, scope, settings.refresh.every)
        if rule is not settings.rule or resolved != settings.scope:
            if held is not None and held.blended is not None:
                raise RuntimeError(
                    "The deferred rounds have been weighted by the rule in use. Change the rule or "
                    "scope between steps."
                )
            settings.refresh = Refresh(settings.refresh.every)
        settings.rule, settings.scope, self.scope = rule, resolved, scope

    # Rounds

    def record_loss(self, loss: Tensor | float) -> None:
        if self._round is None:
            raise RuntimeError("record_loss() belongs inside the loop over grouped().")
        if isinstance(loss, Tensor):
            if loss.numel() != 1:
                raise ValueError(f"Expected a scalar loss, found shape {tuple(loss.shape)}.")
            loss = loss.detach().reshape(())
        self._round.held.add_loss(self._round.turn, loss)

    def turns(
        self, items: Mapping[Hashable, Any], *, defer: bool, diagnose: bool
    ) -> Generator[tuple[Any, Any], None, None]:
        round = self._open(len(items), defer, diagnose)
        self._losses_may_be_scaled = False
        try:
            self._begin_turns(round, items)
            # In a turn, it would miss the last step's gradient, which has been set aside.
            with self.settings.inner.zero_grad_replaced(self._refuse_zero_grad):
                for round.turn, item in items.items():
                    yield round.turn, item
                    self._end_turn(round)
        except BaseException:
            # Python closes an abandoned generator where exceptions are only printed.
            self._close_early(round)
            raise
        self._close(round, completed=True)

    @untraced
    def backward(
        self, losses: NamedLosses, features: Any, *, defer: bool, diagnose: bool, retain_graph: bool
    ) -> None:
        settings = self.settings
        named = None if features is None else named_features(features, settings.scope)
        round = self._open(len(losses), defer, diagnose)
        self._losses_may_be_scaled = True
        try:
            live = {name: loss for name, loss in losses.items() if loss is not None}
            if not live and round.ranks is None:
                raise ValueError(
                    f"Each of the losses {list(losses)} has no graph: none requires grad. Were "
                    "they detached, or computed under no_grad()?"
                )
            if named is not None and not weighs_losses(settings.rule, settings.scope):
                backward_at_features(round, losses, named, retain_graph)
            elif not backward_weighted(round, losses, retain_graph):
                round.begin_turns(list(live))
                for name in losses:
                    round.held.names.setdefault(name, False)
                for number, (round.turn, loss) in enumerate(live.items(), 1):
                    round.held.add_loss(round.turn, round.unscaled(loss))
                    loss.backward(retain_graph=retain_graph or number < len(live))
                    round.end_turn(completed=True)
        except BaseException:
            self._close_early(round)
            raise
        self._close(round, completed=True)

    @untraced
    def _open(self, count: int, defer: bool, diagnose: bool) -> OpenRound:
        self.check_between_rounds("Starting another round")
        self._check_no_pass_was_missed()
        self._guard_inner_steps()
        if not weighs_losses(self.settings.rule, self.settings.scope):
            check_group_count(count)
        self._round = OpenRound(self.settings, self._still_held(), defer=defer, diagnose=diagnose)
        self._held = self._steps_without_round = None
        return self._round

    @untraced
    def _begin_turns(self, round: OpenRound, items: Mapping[Hashable, Any]) -> None:
        round.begin_turns(list(items))

    @untraced
    def _end_turn(self, round: OpenRound) -> None:
        round.end_turn(completed=True)

    def _close_early(self, round: OpenRound) -> None:
        try:
            self._close(round, completed=False)
        except Exception as error:
            self._unreported = error

    @untraced
    def _close(self, round: OpenRound, *, completed: bool) -> None:
        self._round = None
        try:
            round.close(completed=completed)
        finally:
            # Deferred groups, or those of a refused round, stay until they are cleared or used.
            if round.held.names:
                self._held = round.held
                self._held.watch()
        if not round.defer:
            self.diagnostics = round.diagnostics
        self._has_seen_gradient |= round.any_gradient
        if round.any_gradient or not completed:
            return
        if not (self._has_seen_gradient or round.ranks):
            raise RuntimeError(
                "The round was empty: no turn left a gradient on this optimizer's parameters. "
                "Call backward() inside the loop, on a loss that depends on them."
            )
        # Views may see nothing, so this is a fault only if the passes turn out to come later.
        self._after_empty_round = [
            (each, each.grad, 0 if each.grad is None else version_of(each.grad))
            for each in round.parameters
        ]
