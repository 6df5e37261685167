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

    >>> import torch
    >>> x = torch.zeros(2, requires_grad=True)
    >>> opt = ReconciledOptimizer(torch.optim.Adam([x]), rule="symmetric")
    >>> opt.backward({"near": x[0], "far": x[1] - x[0]})
    >>> x.grad
    tensor([0.5000, 1.5000])

    Args:
        optimizer: One optimizer, or a mapping or sequence of them, reconciled jointly.
        rule: A name from `available_rules()`, or a rule instance.
        scope: The unit in which conflict is judged: "global" (all parameters), "param_group",
            "tensor" or "row". A row is row i of all `per_row` tensors together, and every other
            tensor is then one unit. By default, the rule's published scope.
        refresh_every: Solve for the weights on the first and every nth round only, and reuse them
            by group name in between, so that `backward` takes one pass and `grouped` keeps one
            running total. A group without a weight forces a refresh, as does an overflow or a
            change of rule. Heads keep their own gradient. The scope is then global.
        exclude: Parameters whose gradients are only summed, such as exposure or pose: tensors, or
            the name of the parameter, its group or its optimizer.
        per_row: The tensors with one row per Gaussian, given as for `exclude`. By default, those
            with the largest leading size; a 1-D tensor counts if it has that length, but does not
            set it. Name them if something else is longer, such as a 2-D hash table.
        scaler: The GradScaler in use. `nash_mtl`, `fairgrad`, `symmetric` with `eps` and most
            rules that use losses need it, and without it `scaler.step` refuses them. With it,
            diagnostics are unscaled too. Autocast alone needs nothing.
        distributed: What plain parameters outside DDP are across ranks: "replicated", "sharded",
            or "local" for ranks that train on their own. A DDP module is accepted too, though
            every one is found unasked.
        process_group: The ranks that share the parameters. By default DDP's, else all.
        rule_options: The rule's options.

    **What a round leaves in .grad.** A round is one loop over `grouped` or one call of `backward`.
    With no round at all, training is bit-identical to the inner optimizer's.

    - Gradient from outside the round, such as a regulariser's, is added as it is.
    - A parameter that one group alone reaches (a head) keeps that gradient and stays out of the
      inner products. A gradient of all zeros does not reach it. Only the rules that weight losses
      scale heads. Where no group has a gradient, `.grad` stays None.
    - A group that is all zeros in a unit sits that unit out, and a last remaining group is left
      unchanged. So a Gaussian that one view cannot see is never frozen. Weighted losses stay
      linear.
    - A unit with a gradient that is not finite is summed, so that GradScaler sees it, and the
      rule's state stays as it was.
    - Sparse (COO), complex, half-precision, empty, tied, frozen and multi-device parameters work.
      Sparse stays sparse. Float64 gradients' norms must lie between 1e-150 and 1e150.
    - A round has at most 256 groups, except under the rules that weight losses.

    **As an optimizer.** Schedulers work on the wrapper or on an inner optimizer. `param_groups` and
    `state` are the inner optimizers' own, and hooks are called with the inner optimizer. Other
    methods, such as a schedule-free optimizer's `eval()`, are called on each that has them. Pickle
    and deepcopy give an independent optimizer. With several optimizers, a closure and the step
    hooks run once per step, `add_param_group` must be called on one of them, and LBFGS is refused.

    **Under torch.compile.** A compiled backward pass may overwrite what it saved, and then cannot
    run once per loss. Making a wrapper turns that off (`donated_buffer`), and has what was compiled
    before compile again. So wrap before the forward pass of the first round.

    **Across ranks.** Each round exchanges a few integers, so that ranks that differ in groups,
    rule, options, scope or shapes raise an error and do not hang. A constant loss counts as zero on
    its rank. `graddrop` on shards or features, and `random` on sharded rows, draw differently from
    a single process, with the same distribution. These set-ups are refused, with the reason:

    - plain parameters outside DDP without `distributed`, unless the rule is `sum` or `mean`;
    - DDP's `static_graph=True`;
    - under FSDP, a loss that is constant on some ranks only, or gradient sync off in a turn;
    - row scope on tensors that are not sharded alike along their first dimension.

    **Kernels.** Reconciling reads the gradients twice and writes the result over the first group's.
    It uses numba 0.59 or later on a CPU, Triton 3.6 or later from compute capability 8.0 on, and
    torch operations otherwise, which `GRADSURGERY_KERNELS=torch` forces. A torch that cannot tell
    who else holds a gradient, such as 1.12, costs one more copy of each group's but the last.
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

        Each turn starts with `.grad` empty. When the loop ends, is left early or raises, `.grad` is
        final. A tensor that you can still reach, such as a `.grad` that you kept, is never written
        to. Do not keep the iterator in a variable: the round ends when Python drops it.

        Stepping, clearing an optimizer's gradients or replacing parameters inside the loop is an
        error, and so are backward passes that miss the round, as after `list(opt.grouped(...))`.
        Between rounds, parameters may be replaced freely.

        Args:
            items: A mapping, or a sequence, whose names are its indices.
            defer: Keep the groups apart, by name, until the next round without it, which
                reconciles once. Until then `step()` is an error, and clearing gradients in any way
                drops the groups. To notice that, the smallest float is left in each `.grad`.
            diagnose: Measure this round for `diagnostics()`.

        >>> import torch
        >>> x = torch.zeros(2, requires_grad=True)
        >>> opt = ReconciledOptimizer(torch.optim.Adam([x]))
        >>> for micro_batch in range(4):
        ...     views = {"near": [1.0, 0.0], "far": [-1.0, 1.0]}
        ...     for name, view in opt.grouped(views, defer=micro_batch < 3):
        ...         (x @ torch.tensor(view)).backward()
        >>> x.grad
        tensor([2., 6.])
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
            losses: A mapping or a sequence. A constant loss sits the round out, and it is an error
                if all do. Under a GradScaler, pass `scaler.scale(loss)` for each.
            features: The shared representation. The rule is applied to the losses' gradients with
                respect to it, and the result passes through the trunk once. Heads keep their own
                gradient, and a path that bypasses the features is summed. Scope "tensor" is per
                feature tensor and "row" per sample. This is LibMTL's `rep_grad`; TorchJD's
                `features` means something else. Pass the very tensors that the heads were given,
                and run the heads outside a compiled or checkpointed trunk.
            defer: As for `grouped`. All rounds of one step must use `features`, or none, and the
                rule cannot change between deferred rounds of one pass.
            diagnose: As for `grouped`. With `features`, it measures their gradients.
            retain_graph: Keep the graph after the round too.

        A rule that weights losses, `features` and the rounds between refreshes take one backward
        pass, and other rounds one per loss. These cases take more, for the same result:

        - `diagnose` without `features` takes one pass per loss.
        - So does `defer` under `famo`, `geometric` or `stch`, which need the whole step's losses.
        - `defer` with `features` adds one per loss and feature, except in row scope.
        - `exclude` adds one. So does, between refreshes, a head with a weight under 0.001 or a
          parameter of another optimizer.
        """
        named = {name: _checked(name, loss) for name, loss in by_name(losses, "losses").items()}
        self._state.backward(
            named, features, defer=defer, diagnose=diagnose, retain_graph=retain_graph
        )

    def record_loss(self, loss: Tensor | float) -> None:
        """Inside a turn of `grouped`, give the group's loss to the rules that use it.

        Those are `uncertainty`, `dwa`, `famo`, `geometric`, `stch`, `db_mtl`, `gradnorm` with
        `alpha`, and `mgda` with loss normalisation. Several calls in a turn add up.
        """
        self._state.record_loss(loss)

    def diagnostics(self) -> dict[str, float]:
        """Measures of the last round, which needs `diagnose=True`, as a flat dict for any logger.

        - `cosine/TENSOR/A,B`: the cosine of two groups' gradients, if neither is zero.
        - `norm/TENSOR/A`: the length of a group's gradient.
        - `weight/TENSOR/A`: its weight in the result; in row scope, the mean over the rows that it
          reaches. Coordinate-wise rules have none.
        - `conflict_rate/TENSOR`: the share of pairs with a negative cosine. Noise gives one half.
        - `conflict_rate`: the mean of that over the tensors.
        - `row_conflict_rate`: in row scope, the share among the pairs that meet in a row.

        Only tensors that two groups reach appear. A tensor is named by `named_parameters()` if the
        optimizer was given those, else by its optimizer's key and its group's "name", else by its
        position.

        >>> import torch
        >>> x = torch.zeros(2, requires_grad=True)
        >>> opt = ReconciledOptimizer({"means": torch.optim.Adam([x])})
        >>> opt.backward({"near": x[0], "far": x[1] - x[0]}, diagnose=True)
        >>> opt.diagnostics()["conflict_rate/means"]
        1.0
        """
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
        """The inner optimizer's state, or each one's under its key, and a "gradsurgery" entry.

        The entry holds a format version, the rule with its options and state, the scope and any
        reused weights. Like `.grad`, deferred groups are not saved. The result loads with
        `weights_only=True`, also into a bare optimizer, and on a CPU a resumed run equals an
        unbroken one bit for bit.
        """
        return saving.state_dict(self._state)

    def load_state_dict(self, state_dict: Mapping[Any, Any] | Sequence[Any]) -> None:
        """Load what `state_dict` gave, or what the bare optimizers' did.

        A wrapper that was built as the saved one was gets back a rule that was assigned mid-run.
        One that was built with another rule keeps it.
        """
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
