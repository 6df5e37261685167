"""`reconcile`: a rule applied to gradients that are already at hand."""

from __future__ import annotations

from typing import Any, Hashable, Mapping, Sequence, Union, overload

from torch import Tensor

from gradsurgery._engine.batches import Gradients, in_layout_of, is_ordinary
from gradsurgery._engine.reconciliation import Reconciliation, tensors_with_rows
from gradsurgery.rules import Round, Rule, make_rule, resolve_scope

Losses = Union[Mapping[Any, Union[Tensor, float]], Sequence[Union[Tensor, float]], Tensor]


@overload
def reconcile(
    gradients: Tensor | Sequence[Tensor] | Mapping[Any, Tensor],
    rule: str | Rule = ...,
    scope: str | None = ...,
    *,
    losses: Losses | None = ...,
    **options: Any,
) -> Tensor: ...


@overload
def reconcile(
    gradients: Sequence[Gradients] | Mapping[Any, Gradients],
    rule: str | Rule = ...,
    scope: str | None = ...,
    *,
    losses: Losses | None = ...,
    **options: Any,
) -> list[Tensor | None]: ...


def reconcile(
    gradients: Any,
    rule: str | Rule = "symmetric",
    scope: str | None = None,
    *,
    losses: Losses | None = None,
    **options: Any,
) -> Any:
    """Reconcile K groups' gradients. The input is left unchanged; the result has no graph.

    Args:
        gradients: A K x D tensor, or K lists of tensors, in which None marks a tensor that the
            group does not reach. A mapping in place of the outer list names the groups.
        rule: A name from `available_rules()`. Pass an instance from `make_rule` instead to carry
            a rule's state or random draws from call to call.
        scope: "global", "tensor" or "row"; "param_group" takes all tensors as one. By default, the
            rule's published one.
        losses: Each group's loss, for the rules that use it.
        options: The rule's options.

    Returns:
        D values, or one list of tensors.

    >>> import torch
    >>> reconcile(torch.tensor([[1.0, 0.0], [-1.0, 1.0]]))
    tensor([0.5000, 1.5000])
    """
    rule = make_rule(rule, **options)
    resolved_scope = resolve_scope(rule, scope)
    if isinstance(gradients, Tensor) and gradients.dim() < 2:
        raise ValueError(f"Expected a K x D tensor, found shape {tuple(gradients.shape)}.")
    named = by_name(gradients.unbind() if isinstance(gradients, Tensor) else gradients, "gradients")
    single = all(isinstance(group, Tensor) for group in named.values())
    columns = columns_of([[group] if single else group for group in named.values()])
    round = Round(list(named), {} if losses is None else by_name(losses, "losses"))
    if losses is not None and not isinstance(losses, Mapping):
        round.losses = dict(zip(round.names, round.losses.values()))

    work = Reconciliation(rule, resolved_scope, round, in_place=False)
    if resolved_scope == "row":
        models = [next((each for each in column if each is not None), None) for column in columns]
        work.per_row = tensors_with_rows(models)
    if rule.remembers_units:
        work.labels = [str(index) for index in range(len(columns))]
    results = work.run(columns)
    return results[0] if single else results


def by_name(items: Any, what: str) -> dict[Hashable, Any]:
    """A mapping as it is, and a sequence by its indices."""
    if not isinstance(items, Mapping):
        try:
            if isinstance(items, (str, bytes)):
                raise TypeError
            iterator = iter(items)
        except TypeError:
            raise TypeError(
                f"Expected a mapping or sequence of {what}, found {type(items).__name__}."
            ) from None
        items = enumerate(iterator)
    named = dict(items)
    if not named:
        raise ValueError(f"A round needs at least one group, but the {what} are empty.")
    return named


def columns_of(groups: Sequence[Any]) -> list[Gradients]:
    """The groups' lists of tensors as columns, checked, and laid out alike within each."""
    if any(isinstance(group, Tensor) or not isinstance(group, Sequence) for group in groups):
        raise TypeError("Expected each group to be a tensor, or each to be a list of tensors.")
    if len({len(group) for group in groups}) > 1:
        lengths = [len(group) for group in groups]
        raise ValueError(f"Expected the same number of tensors in every group, found {lengths}.")
    return [_checked(column, index) for index, column in enumerate(zip(*groups))]


def _checked(column: Sequence[Any], index: int) -> Gradients:
    model, kind, ordinary = None, None, True
    for gradient in column:
        if gradient is None:
            continue
        if not isinstance(gradient, Tensor):
            raise TypeError(f"Expected tensors or None, found {type(gradient).__name__}.")
        own = gradient.shape, gradient.dtype, gradient.device
        if kind is None:
            kind = own
            if not (gradient.is_floating_point() or gradient.is_complex()):
                raise TypeError(f"Expected floating-point gradients, found {gradient.dtype}.")
        elif own != kind:
            raise ValueError(f"The groups differ in tensor {index}: found {kind} and {own}.")
        if model is None or model.is_sparse:
            model = gradient
        ordinary = ordinary and is_ordinary(gradient)
    if ordinary or model is None:
        return column
    return [None if gradient is None else in_layout_of(model, gradient) for gradient in column]
