"""The way from each group's gradients to one gradient per parameter."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import Any, Collection, Iterator, Sequence

import torch
from torch import Tensor

from gradsurgery._distributed.ranks import Ranks
from gradsurgery._engine.batches import Batches, Gradients, holds_something
from gradsurgery._engine.diagnostics import RoundDiagnostics
from gradsurgery._engine.running_sum import RunningSum, add_into
from gradsurgery._engine.weighing import (
    check_group_count,
    combined_values,
    shared_columns,
    unit_weights,
)
from gradsurgery._kernels.tiles import Tile, column_tiles, row_tiles
from gradsurgery._torch_compat import is_cpu, norm_each, segment_sums, stored_values
from gradsurgery.rules import (
    CoordinateRule,
    GramRule,
    Groups,
    LinearRule,
    LossRule,
    Round,
    Rule,
    Scope,
)


def weighs_losses(rule: Rule, scope: Scope) -> bool:
    """Whether the result is the gradient of a weighted loss, and so needs no Gram matrix."""
    return isinstance(rule, LinearRule) or (isinstance(rule, LossRule) and scope == "global")


@dataclasses.dataclass
class Reconciliation:
    """One pass of a rule over a round's columns. Parameters go by their column's index."""

    rule: Rule
    scope: Scope
    round: Round
    #: Whether the result may be written over a column's first dense gradient, or its sparse ones.
    in_place: bool
    per_row: Sequence[int] = ()
    excluded: Collection[int] = ()
    #: Each column's parameter group, in ascending order. By default there is one.
    param_groups: Sequence[int] = ()
    #: Needed only for diagnostics and by rules that remember units.
    labels: Sequence[str] = ()
    ranks: Ranks | None = None
    diagnostics: RoundDiagnostics | None = None
    #: Set if the groups have gradient beyond the columns, so that zeros in these say nothing.
    never_zero: bool = False

    def __post_init__(self) -> None:
        #: What `run` found: the columns taken whole, their Gram matrices, and their weights.
        self.indices: Sequence[int] = ()
        self.gram: Tensor | None = None
        self.weights: Tensor | None = None
        #: For a rule that weighs losses, its weights instead.
        self.loss_weights: list[float] = []

    def run(
        self, columns: Sequence[Gradients], earlier_gram: Tensor | None = None
    ) -> list[Tensor | None]:
        """A refusal comes before anything is written.

        `earlier_gram` is that of further parts of the columns, which are not at hand.
        """
        if isinstance(self.rule, LossRule) and weighs_losses(self.rule, self.scope):
            return self._weighted_sum(self.rule, columns)
        check_group_count(len(self.round.names))
        self.rule.begin(self.round)
        whole, rows = self._sort(columns)
        self.indices, self.gram = whole.indices, self._measure(whole, rows, earlier_gram)
        per_column = None if self.gram is None else self._weigh(self.gram)
        evidence = [self.gram, *self._reconcile_rows(rows)]
        if per_column is not None:
            self._write(whole, per_column)

        reconciled = {**whole.results(), **rows.results()}
        results = []
        for index, column in enumerate(columns):
            result = reconciled.get(index)
            if result is None:
                own = [g if self.in_place else g.clone() for g in column if g is not None]
                result = functools.reduce(add_into, own, None)
                evidence.append(result)
            elif self.ranks is not None:
                result = self.ranks.whole(index, result)
            results.append(result)
        commit_state(self.rule, self.round, evidence, self.ranks)
        return results

    def _weighted_sum(self, rule: LossRule, columns: Sequence[Gradients]) -> list[Tensor | None]:
        names, groups = self.round.names, list(zip(*columns))
        round = self.round
        if rule.skips_zero_groups and not self.never_zero:
            kept = itertools.compress(names, self._not_zero(groups))
            round = dataclasses.replace(round, names=list(kept) or names)
            round.listed = round.listed or names
        rule.begin(round)
        by_name = dict(zip(round.names, rule.loss_weights(round)))
        weights = self.loss_weights = [by_name.get(name, 0.0) for name in names]
        if self.diagnostics is not None:
            self._measure(*self._sort(columns))
            self.diagnostics.see_weights(torch.tensor([weights], dtype=torch.float64))
        common = weights[0] if len(set(weights)) == 1 else None
        start: list[Tensor | None] = [None] * len(columns)
        total = RunningSum(start, self.excluded, scaled=common != 1, in_place=self.in_place)
        for group, weight in zip(groups, weights):
            total.add(group, weight if common is None else 1.0)
        results = total.result(1.0 if common is None else common)
        commit_state(rule, round, results, self.ranks)
        return results

    def _sort(self, columns: Sequence[Gradients]) -> tuple[Batches, Batches]:
        """The columns that two groups may reach: those taken whole, and those taken by row."""
        shared = {
            index: column if self.ranks is None else self.ranks.local_parts(column)
            for index, column in enumerate(columns)
            if _has_two(column) and index not in self.excluded
        }
        by_row = [index for index in self.per_row if index in shared]
        whole = sorted(shared.keys() - by_row) if by_row else list(shared)
        # A head must stay out of its rows' inner products. Where the host can look without a
        # wait of its own, it drops it here; elsewhere the kernels are told on the device.
        flagged = self.ranks is None and not all(
            is_cpu(each) for index in by_row for each in shared[index] if each is not None
        )
        if by_row and not flagged:
            reach = iter(self._not_zero([[each] for index in by_row for each in shared[index]]))
            by_row = [index for index in by_row if sum(next(reach) for _ in shared[index]) > 1]
        is_sharded = None if self.ranks is None else self.ranks.is_sharded
        rows = Batches(shared, by_row, by_row=True, in_place=self.in_place, is_sharded=is_sharded)
        flags = shared_columns(rows.gram(len(self.round.names))) if flagged else None
        if flags is not None:
            for batch in rows.all:
                batch.kernels.shared = rows.share_of(batch, flags).to(batch.kernels.device)
        in_place = self.in_place
        return Batches(shared, whole, by_row=False, in_place=in_place, is_sharded=is_sharded), rows

    def _not_zero(self, sets: Sequence[Gradients]) -> list[bool]:
        """Whether each set of tensors holds anything but zeros, on any rank."""
        found = [any(map(holds_something, tensors)) for tensors in sets]
        return found if self.ranks is None else self.ranks.on_any_rank(found)

    def _measure(
        self, whole: Batches, rows: Batches, earlier: Tensor | None = None
    ) -> Tensor | None:
        gram = self._gram(whole)
        if gram is not None and earlier is not None:
            gram = gram + earlier.to(gram.device)
        if self.diagnostics is not None:
            labels = [self.labels[index] for index in (*whole.indices, *rows.indices)]
            self.diagnostics.see_tensors(labels, gram, self._gram(rows))
        return gram

    def _gram(self, tensors: Batches) -> Tensor | None:
        if not tensors.indices:
            return None
        gram = tensors.gram(len(self.round.names))
        return gram if self.ranks is None else self.ranks.total_grams(gram, tensors.indices)

    def _weigh(self, gram: Tensor) -> Tensor:
        """Each column's weights; for a coordinate rule, the squared norms in its unit."""
        shared, lengths, units = None, None, gram
        if self.scope in ("tensor", "row"):
            names = [self.labels[index] if self.labels else "" for index in self.indices]
        else:
            shared = shared_columns(gram)
            units = gram if shared is None else gram.masked_fill(~shared[:, None, None], 0)
            if self.scope == "global" or not self.param_groups:
                units, names = units.sum(0, keepdim=True), ["all"]
            else:
                runs = itertools.groupby(self.param_groups[index] for index in self.indices)
                counts = {f"group{number}": len(list(run)) for number, run in runs}
                lengths = torch.tensor(list(counts.values()), device="cpu")
                lengths = lengths.to(gram.device, non_blocking=True)
                units, names = segment_sums(units, lengths), list(counts)
        if isinstance(self.rule, GramRule):
            values = unit_weights(self.rule, units, Groups(self.round, gram.device, 0, names))
        else:
            values = units.diagonal(0, 1, 2)
        if lengths is not None:
            values = values.repeat_interleave(lengths, 0, output_size=len(gram))
        if not isinstance(self.rule, GramRule):
            own = gram.diagonal(0, 1, 2)
            return values if shared is None else torch.where(shared[:, None], values, own)
        if shared is not None:
            values = values.expand(len(gram), -1).masked_fill(~shared[:, None], 1)
        self.weights = values
        if self.diagnostics is not None:
            self.diagnostics.see_weights(values)
        return values

    def _write(self, whole: Batches, per_column: Tensor) -> None:
        for batch in whole.all:
            own = whole.share_of(batch, per_column)
            if not isinstance(self.rule, CoordinateRule):
                batch.kernels.weighted_sum(own)
                continue
            own = own.to(batch.kernels.device)
            for number, tile in enumerate(column_tiles(batch.columns, batch.outputs)):
                self._combine(self.rule, tile, tile.per_line(own), (0, batch.indices[0], number))

    def _reconcile_rows(self, rows: Batches) -> list[Tensor]:
        """A block at a time, which bounds the memory and lets a CPU fetch each value once."""
        rule, evidence = self.rule, []
        for start, stop in _row_blocks(rows, len(self.round.names)):
            gram = rows.all[0].kernels.row_gram(start, stop)
            for batch in rows.all[1:]:
                gram += batch.kernels.row_gram(start, stop).to(gram.device)
            weights = None
            if isinstance(rule, GramRule):
                weights = unit_weights(rule, gram, Groups(self.round, gram.device, start + 1))
            if self.round.staged:
                evidence.append(gram.sum())
            if self.diagnostics is not None:
                self.diagnostics.see_rows(gram, weights)
            for batch in rows.all:
                device, shared = batch.kernels.device, batch.kernels.shared
                if weights is not None:
                    batch.kernels.row_weighted_sum(weights.to(device), start)
                elif isinstance(rule, CoordinateRule):
                    squares = gram.diagonal(0, 1, 2).to(device)
                    tiles = row_tiles(batch.columns, batch.outputs, start, stop)
                    for number, tile in enumerate(tiles):
                        own = tile.of_rows(squares)
                        own = own if shared is None else own * shared[tile.column]
                        self._combine(rule, tile, own, (start + 1, batch.indices[0], number))
        return evidence

    def _combine(
        self, rule: CoordinateRule, tile: Tile, squares: Tensor, stream: tuple[int, ...]
    ) -> None:
        values = tile.stacked(torch.promote_types(tile.values[0].dtype, torch.float32))
        groups = Groups(self.round, values.device, hash(stream))
        tile.store(combined_values(rule, values, squares, groups))


def commit_state(rule: Rule, round: Round, evidence: Gradients, ranks: Ranks | None) -> None:
    """Let the rule remember the round, unless something in it was not finite."""
    if round.staged:
        finite = all(map(math.isfinite, round.staged.values())) and _all_finite(evidence)
        if finite if ranks is None else not ranks.on_any_rank([not finite])[0]:
            rule.state.update(round.staged)


def _all_finite(tensors: Gradients) -> bool:
    values = [stored_values(each) for each in tensors if each is not None]
    alike: dict[Any, list[Tensor]] = {}
    for each in values:
        alike.setdefault((each.device, each.dtype), []).append(each)
    # A norm is quick, and can err only by overflowing.
    norms = (sum(torch.stack(norm_each(tensors)).tolist()) for tensors in alike.values())
    return all(map(math.isfinite, norms)) or all(each.isfinite().all() for each in values)


def tensors_with_rows(tensors: Gradients) -> list[int]:
    """The tensors that hold one row per Gaussian: those with the largest leading size.

    Vectors count towards that size only if there is nothing else, as a flat table of network
    weights may be longer than the list of Gaussians.
    """
    shapes = {i: each.shape for i, each in enumerate(tensors) if each is not None and each.dim()}
    leading = [shape[0] for shape in shapes.values() if len(shape) > 1]
    row_count = max(leading or [shape[0] for shape in shapes.values()], default=0)
    return [index for index, shape in shapes.items() if shape[0] == row_count]


def _row_blocks(rows: Batches, group_count: int) -> Iterator[tuple[int, int]]:
    if rows.all:
        sample = rows.all[0].outputs[0]
        # A CPU wants a block that stays in its cache; a GPU wants few launches.
        size = 2**15 // group_count if is_cpu(sample) else 2**22 // group_count**2
        for start in range(0, len(sample), size):
            yield start, min(start + size, len(sample))


def _has_two(column: Gradients) -> bool:
    seen = False
    for gradient in column:
        if gradient is not None:
            if seen:
                return True
            seen = True
    return False
