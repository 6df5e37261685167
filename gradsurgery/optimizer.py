"""`ReconciledOptimizer`: the public face of the wrapper."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from torch import Tensor

from gradsurgery import checkpoint
from gradsurgery.distributed import Distribution
from gradsurgery.forwarding import ForwardingOptimizer
from gradsurgery.functional import by_name
from gradsurgery.inner import InnerOptimizers, Optimizers, Selection
from gradsurgery.rules import Rule, Scope, make_rule, resolve_scope
from gradsurgery.settings import Settings
from gradsurgery.surgeon import Surgeon

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Name = TypeVar("Name", bound=Hashable)
Item = TypeVar("Item")


class ReconciledOptimizer(ForwardingOptimizer):
    """Wraps torch optimizers, takes backward passes in groups, and reconciles their gradients.

    Args:
        optimizer: One optimizer, or a mapping or sequence of them, reconciled jointly.
        rule: A name from `available_rules()`, or a rule instance.
        scope: The unit in which conflict is judged: "global", "tensor" or "row". By default, the
            rule's published one.
        exclude: Parameters whose gradients are only summed, as tensors or by the name of the
            parameter, its group or its optimizer.
        per_row: The tensors with one row per Gaussian, given as for `exclude`. By default, those
            with the largest leading size.
        scaler: The GradScaler in use. Rules that do not scale with their input need it.
        distributed: What plain parameters outside DDP are across ranks: "replicated", "sharded",
            or "local" for ranks that train on their own.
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
        exclude: Selection = (),
        per_row: Selection = (),
        scaler: Any = None,
        distributed: Literal["replicated", "sharded", "local"] | None = None,
        process_group: ProcessGroup | None = None,
        **rule_options: Any,
    ) -> None:
        rule = make_rule(rule, **rule_options)
        inner = InnerOptimizers(optimizer)
        settings = Settings(
            inner,
            rule,
            resolve_scope(rule, scope),
            inner.names_for(exclude, "exclude"),
            inner.names_for(per_row, "per_row"),
            scaler,
        )
        self._surgeon = Surgeon(settings, scope, Distribution(distributed, process_group))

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
        return self._surgeon.turns(by_name(items, "items"), defer=defer, diagnose=diagnose)

    def backward(
        self,
        losses: Mapping[Any, Tensor] | Sequence[Tensor] | Tensor,
        *,
        defer: bool = False,
        diagnose: bool = False,
        retain_graph: bool = False,
    ) -> None:
        """A round with one group for each loss. The losses may share a forward pass.

        Under a GradScaler, pass `scaler.scale(loss)` for each. `retain_graph` keeps the graph
        after the last loss too; the other options are those of `grouped`.
        """
        named = by_name(losses, "losses")
        for name, loss in named.items():
            _check_loss(name, loss)
        last, scale = next(reversed(named)), self._surgeon.settings.loss_scale()
        with contextlib.closing(
            self._surgeon.turns(named, defer=defer, diagnose=diagnose)
        ) as turns:
            for name, loss in turns:
                self.record_loss(loss if scale is None else loss / scale.to(loss.device))
                loss.backward(retain_graph=retain_graph or name is not last)

    def record_loss(self, loss: Tensor | float) -> None:
        """Inside a turn of `grouped`, give the group's loss to the rules that use it."""
        self._surgeon.record_loss(loss)

    def diagnostics(self) -> dict[str, float]:
        """Cosines, norms, weights and conflict rates of the last round, as a flat dict."""
        self._surgeon.check_between_rounds("diagnostics()")
        if self._surgeon.diagnostics is None:
            raise RuntimeError("The last round was not measured. Run it with diagnose=True.")
        return self._surgeon.diagnostics.as_dict()

    @property
    def rule(self) -> Rule:
        """The rule in use. Assign a name or an instance to change it between rounds."""
        return self._surgeon.settings.rule

    @rule.setter
    def rule(self, rule: str | Rule) -> None:
        self._choose(make_rule(rule), self._surgeon.scope)

    @property
    def scope(self) -> Scope:
        """The scope in use. Assign None to follow the rule's default."""
        return self._surgeon.settings.scope

    @scope.setter
    def scope(self, scope: str | None) -> None:
        self._choose(self.rule, scope)

    def _choose(self, rule: Rule, scope: str | None) -> None:
        self._surgeon.check_between_rounds("Changing the rule or scope")
        settings = self._surgeon.settings
        settings.scope, settings.rule = resolve_scope(rule, scope), rule
        self._surgeon.scope = scope

    @property
    def scaler(self) -> Any:
        """The GradScaler in use, if given. It can be assigned once a framework has made it."""
        return self._surgeon.settings.scaler

    @scaler.setter
    def scaler(self, scaler: Any) -> None:
        self._surgeon.settings.scaler = scaler

    def state_dict(self) -> dict[Any, Any]:
        """The inner optimizer's state, or each one's under its key, and the rule's."""
        return checkpoint.state_dict(self._surgeon)

    def load_state_dict(self, state_dict: Mapping[Any, Any] | Sequence[Any]) -> None:
        """Load what `state_dict` gave, or what the bare optimizers' did."""
        self._surgeon.check_between_rounds("load_state_dict()")
        checkpoint.load_state_dict(self._surgeon, state_dict)

    def __repr__(self) -> str:
        return f"ReconciledOptimizer({self.optimizers!r}, rule={self.rule!r}, scope={self.scope!r})"


def _check_loss(name: Hashable, loss: Any) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"Expected the loss {name!r} to be a tensor, found {type(loss).__name__}.")
    if loss.numel() != 1:
        raise ValueError(
            f"Expected the loss {name!r} to be a scalar, found shape {tuple(loss.shape)}."
        )
    if not loss.requires_grad:
        raise ValueError(
            f"The loss {name!r} has no graph: it does not require grad. Was it detached, or "
            "computed under no_grad()?"
        )
