"""A round in one backward pass, for weights that are known beforehand."""

from __future__ import annotations

from typing import Any, Callable, Collection, Hashable, Mapping, Optional, Sequence

import torch
from torch import Tensor, nn

from gradsurgery._engine.batches import in_layout_of
from gradsurgery._engine.reconciliation import commit_state, weighs_losses
from gradsurgery._engine.running_sum import scale_in_place
from gradsurgery._torch_compat import is_dtensor, runs_own_backward
from gradsurgery._wrapper.held import add_tables, put_gradients, take_gradients
from gradsurgery._wrapper.refresh import Reused
from gradsurgery._wrapper.round import OpenRound
from gradsurgery.rules import LossRule, Round

#: The losses by name. None stands for a constant one, which sits the round out.
NamedLosses = Mapping[Hashable, Optional[Tensor]]

# Under a smaller weight, a head's gradient could vanish in float16 before it is divided again.
_LEAST_HEAD_WEIGHT = 2.0**-10


class Graph:
    """Which losses reach which leaves, as far as the autograd graph shows."""

    def __init__(self, losses: Sequence[Tensor]) -> None:
        owners: dict[Any, int] = {}
        for position, loss in enumerate(losses):
            nodes = [loss.grad_fn or loss.view_as(loss).grad_fn]
            while nodes:
                node = nodes.pop()
                owner = owners.get(node)
                if node is not None and owner != position and owner != -1:
                    owners[node] = position if owner is None else -1
                    nodes += [each for each, _ in node.next_functions]
        ends = [
            (node.variable, owner) for node, owner in owners.items() if hasattr(node, "variable")
        ]
        self.leaves = {id(leaf): leaf for leaf, _ in ends}
        #: For each leaf, the position of the one loss that reaches it, or -1.
        self.owners = {id(leaf): owner for leaf, owner in ends}
        self.is_complete = not any(map(runs_own_backward, set(map(type, owners))))


def backward_weighted(round: OpenRound, losses: NamedLosses, retain_graph: bool) -> bool:
    """Take the round in one pass if its weights are known. If not, nothing is done."""
    settings, held = round.settings, round.held
    may_know = weighs_losses(settings.rule, settings.scope) or settings.refresh.every > 1
    if not may_know or round.diagnose or held.gradients or held.through_features:
        return False
    step = settle(round, losses, locally=round.defer)
    # Until they have met, ranks can agree only on the names that they were given.
    rule = round.rule_for(step.listed if round.defer and round.ranks else step.names)
    if isinstance(rule, Reused):
        alone = round.is_whole and len(step.names) == 1
        weights = dict.fromkeys(step.names, 1.0) if alone else rule.weights
    elif isinstance(rule, LossRule) and (rule.weighs_ahead or not round.defer):
        if not round.defer:
            rule.begin(step)
        weights = dict(zip(step.names, rule.loss_weights(step) if step.names else ()))
        round.rescale_blended(weights)
        if rule is settings.rule:
            held.blended_weights = weights
    else:
        return False

    live = {name: loss for name, loss in losses.items() if loss is not None}
    roots, factors = list(live.values()), [weights[name] for name in live]
    single = SinglePass(round, roots)
    if isinstance(rule, Reused):
        single.spare_heads(list(live), weights)
    if all(factor == 1 for factor in factors):
        single.summed = []

    def backward() -> None:
        seeds = [torch.full_like(loss, factor) for loss, factor in zip(roots, factors)]
        torch.autograd.backward(roots, seeds, retain_graph=retain_graph)

    single.run(backward, losses)
    if not round.defer and rule is settings.rule:
        commit_state(rule, step, [*round.earlier, *(p.grad for p in round.parameters)], round.ranks)
        if round.refreshes(rule):
            settings.refresh.keep(step.names, list(weights.values()), round.site)
    return True


def settle(round: OpenRound, losses: NamedLosses, *, locally: bool) -> Round:
    step = round.settle(losses, locally=locally)
    if not (step.names or locally):
        raise ValueError("On every rank, all losses are constants: none requires grad.")
    return step


class SinglePass:
    """One backward pass, whose result needs nothing more than each head's weight undone."""

    def __init__(self, round: OpenRound, losses: Sequence[Tensor]) -> None:
        self._round, self._losses = round, losses
        self._graph: Graph | None = None
        #: Tensors that get the plain sum's gradient, from a pass of their own.
        self.summed = [round.parameters[index] for index in sorted(round.excluded)]
        self._heads: list[Tensor] = []
        self._head_weights: list[float] = []

    @property
    def graph(self) -> Graph:
        self._graph = self._graph or Graph(self._losses)
        return self._graph

    def spare_heads(self, names: Sequence[Hashable], weights: Mapping[Hashable, float]) -> None:
        """Have heads, and other optimizers' parameters, end with their own gradient."""
        round, refresh = self._round, self._round.settings.refresh
        by_key = {repr(name): weight for name, weight in weights.items()}
        # The graph shows this micro-batch on this rank, and a head is one over all of them.
        exact = round.is_whole and round.ranks is None and self.graph.is_complete
        for index, parameter in enumerate(round.parameters):
            position = self.graph.owners.get(id(parameter)) if exact else None
            owner = refresh.hidden_heads.get(index)
            if position is None:
                owner = refresh.heads.get(index, owner)
            elif position >= 0:
                owner = repr(names[position])
            if owner is None or index in round.excluded:
                continue
            weight = by_key.get(owner, 0.0) if round.is_whole else refresh.weights.get(owner, 0.0)
            if abs(weight) >= _LEAST_HEAD_WEIGHT:
                self._heads.append(parameter)
                self._head_weights.append(weight)
            elif parameter.requires_grad and (owner in by_key or position is not None):
                self.summed.append(parameter)
        self.summed += self._foreign()

    def _foreign(self) -> list[Tensor]:
        if any(map(is_dtensor, self._round.parameters)):
            return []  # The graph's leaves are FSDP's stand-ins for our own.
        ours, leaves = set(map(id, self._round.parameters)), self.graph.leaves
        return [
            each for key, each in leaves.items() if key not in ours and type(each) is nn.Parameter
        ]

    def run(self, backward: Callable[[], None], losses: NamedLosses) -> None:
        """Add the pass to the step's total, which becomes `.grad` unless the round is deferred."""
        round, held, ranks = self._round, self._round.held, self._round.ranks
        overlaps = False
        if ranks is not None:
            if not round.defer:
                able = bool(self._losses) and not self.summed
                overlaps = ranks.leave_to_ddp(self._losses, self._reached, able)
            if not overlaps:
                ranks.pause_ddp()
        plain = self._plain_sum()
        start = held.blended or [None] * len(round.parameters)
        if not round.defer:
            start, round.earlier = add_tables(start, round.earlier), [None] * len(start)
        put_gradients(round.parameters, start)
        start = held.blended = None  # type: ignore[assignment]
        kept = add_tables(take_gradients(self.summed), plain)
        scale_in_place([head.grad for head in self._heads], self._head_weights)
        try:
            if self._losses:
                backward()
        finally:
            undone = take_gradients(self._heads)
            scale_in_place(undone, [1 / weight for weight in self._head_weights])
            put_gradients(self._heads, undone)
            for tensor, gradient in zip(self.summed, kept):
                tensor.grad = gradient
            self._collect(losses, overlaps)
        if ranks is not None and not round.defer:
            ranks.average([round.earlier], with_ddp=not overlaps)

    def _collect(self, losses: NamedLosses, overlaps: bool) -> None:
        round = self._round
        if round.defer:
            total = round.held.blended = take_gradients(round.parameters)
            round.note_losses(round.held, losses)
        else:
            # Only averaging writes to the result. DDP's may be views of its buckets.
            if round.ranks is None:
                total = [parameter.grad for parameter in round.parameters]
            else:
                only_read = round.ranks.in_ddp if overlaps else ()
                total = round.earlier = take_gradients(round.parameters, only_read)
            round.held.names.update(dict.fromkeys(losses, True))
            round.finish_step()
        round.any_gradient = any(gradient is not None for gradient in total)

    def _reached(self) -> Collection[int]:
        return self.graph.leaves.keys() if self.graph.is_complete else ()

    def _plain_sum(self) -> list[Tensor | None]:
        """The gradients of `summed`. Where it can, autograd skips all that they do not need."""
        wanted = [tensor for tensor in self.summed if tensor.requires_grad]
        if not (wanted and self._losses):
            return [None] * len(self.summed)
        seeds = [torch.ones_like(loss) for loss in self._losses]
        if self.graph.is_complete and not any(map(is_dtensor, wanted)):
            found = torch.autograd.grad(self._losses, wanted, seeds, True, allow_unused=True)
            by_id = {
                id(tensor): in_layout_of(tensor, gradient).clone()
                for tensor, gradient in zip(wanted, found)
                if gradient is not None
            }
        else:
            tensors = [*self._round.parameters, *self._foreign()]
            before = take_gradients(tensors)
            try:
                torch.autograd.backward(self._losses, seeds, retain_graph=True)
            finally:
                by_id = dict(zip(map(id, tensors), take_gradients(tensors)))  # type: ignore[arg-type]
                put_gradients(tensors, before)
        return [by_id.get(id(tensor)) for tensor in self.summed]
