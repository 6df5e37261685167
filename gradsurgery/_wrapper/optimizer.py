"""`ReconciledOptimizer`: the public face of the wrapper."""

from __future__ import annotations

import numbers
from typing import (
    TYPE_CHECKING,
    Any,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    TypeVar,
    overload,
)

from torch import Tensor, nn

from gradsurgery._distributed.placement import Distribution
from gradsurgery._engine.reconcile import by_name
from gradsurgery._wrapper import saving
from gradsurgery._wrapper.forwarding import ForwardingOptimizer
from gradsurgery._wrapper.inner import InnerOptimizers, Optimizers, Selection
from gradsurgery._wrapper.refresh import Refresh
from gradsurgery._wrapper.round import Settings
from gradsurgery._wrapper.state import State, scope_for
from gradsurgery.rules import Rule, Scope, make_rule

if TYPE_CHECKING:
    from typing import Literal

    from torch.distributed import ProcessGroup

Name = TypeVar("Name", bound=Hashable)
Item = TypeVar("Item")


class ReconciledOptimizer(ForwardingOptimizer):
    """An optimizer that takes backward passes in groups, and reconciles their gradients.

    Args:
        optimizer: One optimizer, or a mapping or sequence of them, reconciled jointly.
        rule: A name from `available_rules()`, or a rule instance.
        scope: The unit in which conflict is judged: "global", "param_group", "tensor" or "row".
            By default, the rule's published one.
        refresh_every: Solve for the weights on every nth round only, and reuse them in between.
            The scope is then global.
        exclude: Parameters whose gradients are only summed, as tensors or by the name of the
            parameter, its group or its optimizer.
        per_row: The tensors with one row per Gaussian, given as for `exclude`. By default, those
            with the largest leading size.
        scaler: The GradScaler in use. Rules that do not scale with their input need it.
        distributed: What plain parameters outside DDP are across ranks: "replicated", "sharded",
            or "local" for ranks that train on their own. A DDP module is accepted too.
        process_group: The ranks that share the parameters. By default DDP's, else all.
        rule_options: The rule's options.

    >>> import torch
    >>> x = torch.zeros(2, requires_grad=True)
    >>> opt = ReconciledOptimizer(torch.optim.Adam([x]), rule="symmetric")
    >>> opt.backward({"near": x[0], "far": x[1] - x[0]})
    >>> x.grad
    tensor([0.5000, 1.5000])
    """

    def __init__(
        self,
        optimizer: Optimizers,
        rule: str | Rule = "symmetric",
        scope: str | None = None,
        *,
        refresh_every: int = 1,
        exclude: Selection = (),
        per_row: Selection = (),
        scaler: Any = None,
        distributed: Literal["replicated", "sharded", "local"] | nn.Module | None = None,
        process_group: ProcessGroup | None = None,
        **rule_options: Any,
    ) -> None:
        rule = make_rule(rule, **rule_options)
        inner = InnerOptimizers(optimizer)
        if not isinstance(refresh_every, numbers.Integral) or refresh_every < 1:
            raise ValueError(
                f"Expected refresh_every to be a whole number from 1 on, found {refresh_every!r}."
            )
        settings = Settings(
            inner,
            rule,
            scope_for(rule, scope, refresh_every),
            inner.names_for(exclude, "exclude"),
            inner.names_for(per_row, "per_row"),
            scaler,
            Distribution(distributed, process_group),
            Refresh(int(refresh_every)),
        )
        self._state = State(settings, scope)

    @overload
    def grouped(  # type: ignore[overload-overlap]
        self, items: Mapping[Name, Item], *, defer: bool = ..., diagnose: bool = ...
    ) -> Iterator[tuple[Name, Item]]: ...

    @overload
    def grouped(
        self, items: Iterable[Item], *, defer: bool = ..., diagnose: bool = ...
    ) -> Iterator[tuple[int, Item]]: ...

    def grouped(
        self, items: Any, *, defer: bool = False, diagnose: bool = False
    ) -> Iterator[tuple[Any, Any]]:
        """Yield `(name, item)`. What each turn of the loop leaves in `.grad` is one group.

        When the loop ends, or is left early, `.grad` is final.

        Args:
            items: A mapping, or a sequence, whose names are its indices.
            defer: Keep the groups apart, by name, until the next round without it.
            diagnose: Measure this round for `diagnostics()`.
        """
        return self._state.turns(by_name(items, "items"), defer=defer, diagnose=diagnose)

    def backward(
        self,
        losses: Mapping[Any, Tensor | float] | Sequence[Tensor | float] | Tensor,
        *,
        features: Tensor | Sequence[Tensor] | Mapping[Any, Tensor] | None = None,
        defer: bool = False,
        diagnose: bool = False,
        retain_graph: bool = False,
    ) -> None:
        """A round with one group for each loss. The losses may share a forward pass.

        Args:
            losses: A mapping or a sequence. A constant loss sits the round out. Under a
                GradScaler, pass `scaler.scale(loss)` for each.
            features: The shared representation. The rule is applied to the losses' gradients with
                respect to it, and the result passes through the trunk once.
            defer: As for `grouped`.
            diagnose: As for `grouped`.
            retain_graph: Keep the graph after the round too.
        """
        named = {name: _checked(name, loss) for name, loss in by_name(losses, "losses").items()}
        self._state.backward(
            named, features, defer=defer, diagnose=diagnose, retain_graph=retain_graph
        )

    def record_loss(self, loss: Tensor | float) -> None:
        """Inside a turn of `grouped`, give the group's loss to the rules that use it."""
        self._state.record_loss(loss)

    def diagnostics(self) -> dict[str, float]:
        """Cosines, norms, weights and conflict rates of the last round, as a flat dict."""
        self._state.check_between_rounds("diagnostics()")
        if self._state.diagnostics is None:
            raise RuntimeError("The last round was not measured. Run it with diagnose=True.")
        return self._state.diagnostics.as_dict()

    @property
    def rule(self) -> Rule:
        """The rule in use. Assign a name or an instance to change it between rounds."""
        return self._state.settings.rule

    @rule.setter
    def rule(self, rule: str | Rule) -> None:
        self._state.choose(make_rule(rule), self._state.scope)

    @property
    def scope(self) -> Scope:
        """The scope in use. Assign None to follow the rule's default."""
        return self._state.settings.scope

    @scope.setter
    def scope(self, scope: str | None) -> None:
        self._state.choose(self.rule, scope)

    @property
    def scaler(self) -> Any:
        """The GradScaler in use, if given. It can be assigned once a framework has made it."""
        return self._state.settings.scaler

    @scaler.setter
    def scaler(self, scaler: Any) -> None:
        self._state.settings.scaler = scaler

    def state_dict(self) -> dict[Any, Any]:
        """The inner optimizer's state, or each one's under its key, and the rule's."""
        return saving.state_dict(self._state)

    def load_state_dict(self, state_dict: Mapping[Any, Any] | Sequence[Any]) -> None:
        """Load what `state_dict` gave, or what the bare optimizers' did."""
        self._state.check_between_rounds("load_state_dict()")
        saving.load_state_dict(self._state, state_dict)

    def __repr__(self) -> str:
        return f"ReconciledOptimizer({self.optimizers!r}, rule={self.rule!r}, scope={self.scope!r})"


def _checked(name: Hashable, loss: Any) -> Tensor | None:
    """The loss, or None for a constant."""
    if not isinstance(loss, Tensor):
        if isinstance(loss, numbers.Real):
            return None
        raise TypeError(f"Expected the loss {name!r} to be a tensor, found {type(loss).__name__}.")
    if loss.numel() != 1:
        raise ValueError(
            f"Expected the loss {name!r} to be a scalar, found shape {tuple(loss.shape)}."
        )
    return loss if loss.requires_grad else None
