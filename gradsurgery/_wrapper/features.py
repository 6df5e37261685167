"""A round whose rule is applied at the shared features, so that the trunk is passed once."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from gradsurgery._engine.batches import Batches, Gradients
from gradsurgery._engine.diagnostics import RoundDiagnostics
from gradsurgery._engine.reconcile import by_name, columns_of
from gradsurgery._engine.reconciliation import Reconciliation
from gradsurgery._engine.running_sum import scale_in_place
from gradsurgery._torch_compat import hides_its_inside
from gradsurgery._wrapper.held import Held, add_tables, take_gradients
from gradsurgery._wrapper.one_pass import NamedLosses, SinglePass, settle
from gradsurgery._wrapper.refresh import Reused
from gradsurgery._wrapper.round import OpenRound
from gradsurgery.rules import CoordinateRule


def named_features(features: Any, scope: str) -> dict[str, Tensor]:
    """The user's `features`, checked, each once, under the names that diagnostics show."""
    given = (
        {"features": features} if isinstance(features, Tensor) else by_name(features, "features")
    )
    named: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"Expected features to be tensors, found {type(tensor).__name__}.")
        named.setdefault(id(tensor), (str(name), tensor))
    trained = {name: tensor for name, tensor in named.values() if tensor.requires_grad}
    if not trained:
        raise ValueError("The features have no graph. Were they detached, or is the trunk frozen?")
    sizes = {tensor.shape[:1] for tensor in trained.values()}
    if scope == "row" and (len(sizes) > 1 or () in sizes):
        found = [tuple(tensor.shape) for tensor in trained.values()]
        raise ValueError(f"Row scope needs features with one row per sample, found {found}.")
    return trained


def backward_at_features(
    round: OpenRound, losses: NamedLosses, features: dict[str, Tensor], retain_graph: bool
) -> None:
    settings, held, tensors = round.settings, round.held, list(features.values())
    if held.gradients:
        raise RuntimeError("The deferred rounds did not use features=, so this one cannot.")
    step = settle(round, losses, locally=False)
    live = {name: loss for name, loss in losses.items() if loss is not None}
    pulls = {name: _gradients(loss, tensors) for name, loss in live.items()}
    _check_dependence(pulls, tensors)
    rule = round.rule_for(step.names, "features")
    # Every rank and micro-batch must meet the same columns, whatever its own losses reach.
    absent = [
        None if round.is_whole and round.ranks is None else torch.zeros_like(each)
        for each in tensors
    ]
    groups = {
        name: [
            zero if each is None else each for each, zero in zip(pulls.get(name, absent), absent)
        ]
        for name in step.listed
    }
    needs_whole_batch = not (settings.scope == "row" or isinstance(rule, (CoordinateRule, Reused)))
    if round.defer and needs_whole_batch:
        _hold_apart(round, tensors, pulls, columns_of(list(groups.values())))
        results: Gradients = [None] * len(tensors)
    else:
        columns = columns_of([groups[name] for name in step.names])
        ranks = None if round.ranks is None else round.ranks.for_samples(tensors)
        if ranks is not None:
            # Each rank's loss is a mean over its own samples, so it overstates their gradients.
            scale = torch.ones(()) if step.loss_scale is None else step.loss_scale
            step = dataclasses.replace(step, loss_scale=scale * ranks.size)
        round.diagnostics = RoundDiagnostics(step) if round.diagnose else None
        work = Reconciliation(
            rule,
            settings.scope,
            step,
            in_place=False,
            per_row=range(len(tensors)) if settings.scope == "row" else (),
            labels=list(features),
            ranks=ranks,
            diagnostics=round.diagnostics,
        )
        earlier = None
        if held.feature_gram is not None and len(step.names) > 1:
            places = [step.listed.index(name) for name in step.names]
            earlier = _padded(held, len(tensors), len(step.listed))[:, places][:, :, places]
            earlier = earlier if ranks is None else ranks.total_grams(earlier, range(len(tensors)))
        results = work.run(columns, earlier)
        _blend_held(held, work, len(tensors))
        if round.refreshes(rule):
            settings.refresh.learn(work, columns, "features")
        del work, columns
    del pulls, groups, absent  # The trunk's pass is where memory peaks.

    def backward() -> None:
        with _replaced(tensors, results):
            torch.autograd.backward(list(live.values()), retain_graph=retain_graph)

    SinglePass(round, list(live.values())).run(backward, losses)


def _gradients(loss: Tensor, features: Sequence[Tensor]) -> Gradients:
    return torch.autograd.grad(loss, features, retain_graph=True, allow_unused=True)


def _check_dependence(pulls: dict[Hashable, Gradients], features: Sequence[Tensor]) -> None:
    apart = [name for name, own in pulls.items() if all(each is None for each in own)]
    if apart and any(hides_its_inside(each.grad_fn) for each in features):
        raise ValueError(
            f"Autograd cannot see whether the losses {apart} depend on the features, which come "
            "out of a compiled function, a reentrant checkpoint or DDP's find_unused_parameters."
            " Run the heads outside it, on the features that it returns."
        )
    if apart and len(apart) == len(pulls):
        raise ValueError(
            "No loss depends on the features. Pass the very tensors that the heads were given, not "
            "a view or a copy of them."
        )


@contextlib.contextmanager
def _replaced(features: Sequence[Tensor], gradients: Gradients) -> Iterator[None]:
    """Whatever reaches a feature, the gradient given for it flows on. None stands for zero."""

    def hook(own: Tensor | None) -> Any:
        return torch.zeros_like if own is None else lambda _: own

    handles = [feature.register_hook(hook(own)) for feature, own in zip(features, gradients)]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _hold_apart(
    round: OpenRound,
    features: Sequence[Tensor],
    pulls: dict[Hashable, Gradients],
    columns: Sequence[Gradients],
) -> None:
    """The weights depend on micro-batches to come, so each group passes the trunk on its own."""
    held, indices, count = round.held, range(len(features)), len(columns[0])
    batches = Batches(
        dict(enumerate(columns)), indices, by_row=False, in_place=True, is_sharded=None
    )
    gram = batches.gram(count)
    if held.feature_gram is not None:
        gram = gram + _padded(held, len(features), count).to(gram.device)
    held.feature_gram = gram
    if round.ranks is not None:
        round.ranks.pause_ddp()
    for name, own in pulls.items():
        for index, gradient in enumerate(own):
            if gradient is None:
                continue
            with _replaced(features, [gradient if i == index else None for i in indices]):
                features[index].backward(gradient, retain_graph=True)
            table = take_gradients(round.parameters)
            for excluded in round.excluded:
                table[excluded] = None
            key = index, name
            held.through_features[key] = add_tables(held.through_features.get(key), table)


def _padded(held: Held, feature_count: int, group_count: int) -> Tensor:
    gram = held.feature_gram
    assert gram is not None
    if len(gram) != feature_count:
        raise ValueError(f"The deferred rounds had {len(gram)} features, not {feature_count}.")
    return torch.nn.functional.pad(gram, (0, group_count - gram.shape[1]) * 2)


def _blend_held(held: Held, work: Reconciliation, feature_count: int) -> None:
    """Give the earlier micro-batches the weights of the whole batch."""
    if not held.through_features:
        return
    weights = None if work.weights is None else work.weights.expand(feature_count, -1).tolist()
    for (index, name), table in held.through_features.items():
        weight = 1.0 if weights is None else weights[index][list(work.round.names).index(name)]
        scale_in_place(table, [weight] * len(table))
        held.blended = add_tables(held.blended, table)
    held.through_features, held.feature_gram = {}, None
