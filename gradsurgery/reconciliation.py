"""Reconciles columns of gradients: finds the units, and takes each through the rule."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from gradsurgery.layout import is_plain, make_plain
from gradsurgery.participation import combined_values, unit_weights
from gradsurgery.primitives import Column, Primitives, primitives_for
from gradsurgery.primitives.tiles import Tile, column_tiles, row_tiles
from gradsurgery.rules import CoordinateRule, GramRule, Groups, Round, Rule, Scope

Gradients = Sequence[Tensor | None]


class Shards(Protocol):
    """How parameters that are split between ranks come together."""

    def is_sharded(self, index: int) -> bool: ...

    def total_grams(self, grams: Tensor, indices: Sequence[int]) -> Tensor:
        """The Gram matrices of the whole parameters, given this rank's."""

    def on_all_ranks(self, holds: bool) -> bool: ...


@dataclasses.dataclass
class Bucket:
    """Columns that one implementation of the primitives can take together."""

    indices: list[int] = dataclasses.field(default_factory=list)
    columns: list[Column] = dataclasses.field(default_factory=list)
    outputs: list[Tensor] = dataclasses.field(default_factory=list)
    stream: int = 0
    primitives: Primitives = dataclasses.field(init=False)


class Reconciliation:
    """One pass of a rule over the columns that at least two groups reach, keyed by any index."""

    def __init__(
        self,
        columns: dict[int, Gradients],
        round: Round,
        *,
        per_row: Collection[int] = (),
        in_place: bool,
        shards: Shards | None = None,
    ) -> None:
        self.round, self.shards = round, shards
        self.whole_indices = [index for index in columns if index not in per_row]
        self.row_indices = [index for index in per_row if index in columns]
        #: The weights that were used, for diagnostics: one entry for each of `whole_indices`.
        self.weights: Tensor | None = None
        self._gram: Tensor | None = None
        self._results: dict[int, Tensor] = {}
        self._finishers: dict[int, Callable[[], Tensor]] = {}
        self._checks: list[Tensor] = []
        self.whole = self._buckets(columns, self.whole_indices, False, in_place)
        self.rows = self._buckets(columns, self.row_indices, True, in_place)

    def _buckets(
        self, columns: dict[int, Gradients], indices: list[int], by_row: bool, in_place: bool
    ) -> list[Bucket]:
        buckets: dict[Any, Bucket] = {}
        for index in indices:
            column: Any = columns[index]
            if is_plain(column):
                output = column[0] if in_place else torch.empty_like(column[0])
                self._results[index] = output
            else:
                column, output, finish = make_plain(column, by_row=by_row, in_place=in_place)
                self._finishers[index] = finish
            if output.numel():
                # Copies of a parameter must get the same random draws on every rank, so they
                # never share a bucket with shards, whose sizes differ.
                key = output.device, output.dtype, self.shards and self.shards.is_sharded(index)
                if (bucket := buckets.get(key)) is None:
                    bucket = buckets[key] = Bucket(stream=index)
                bucket.indices.append(index)
                bucket.columns.append(column)
                bucket.outputs.append(output)
        for bucket in buckets.values():
            bucket.primitives = primitives_for(bucket.columns, bucket.outputs)
        return list(buckets.values())

    def gram(self) -> Tensor:
        """The Gram matrix of each of `whole_indices`, over all ranks."""
        if self._gram is None:
            if self.shards is None and self._is_one_bucket():
                self._gram = self.whole[0].primitives.gram()
            else:
                self._gram = self.gram_of(self.whole, self.whole_indices)
        return self._gram

    def gram_of(self, buckets: Sequence[Bucket], indices: Sequence[int]) -> Tensor:
        count = len(self.round.names)
        grams = [bucket.primitives.gram() for bucket in buckets]
        device = grams[0].device if grams else torch.device("cpu")
        local = {
            index: gram
            for bucket, batch in zip(buckets, grams, strict=True)
            for index, gram in zip(bucket.indices, batch.to(device), strict=True)
        }
        zero = torch.zeros((count, count), dtype=torch.float64, device=device)
        stack = torch.stack([local.get(index, zero) for index in indices])
        return stack if self.shards is None else self.shards.total_grams(stack, indices)

    def _is_one_bucket(self) -> bool:
        return len(self.whole) == 1 and len(self.whole[0].indices) == len(self.whole_indices)

    def run(
        self,
        rule: Rule,
        scope: Scope,
        labels: Sequence[str],
        on_rows: Callable[[Tensor, Tensor | None], None] | None = None,
    ) -> dict[int, Tensor]:
        """The reconciled gradients. `on_rows` sees each block of rows' Gram matrices and weights."""
        # Both kinds of unit are weighed before either is written, so a refusal changes nothing.
        write_whole = self._prepare_whole(rule, scope, labels) if self.whole_indices else None
        if self.rows:
            self._run_rows(rule, on_rows)
        if write_whole is not None:
            write_whole()
        for index, finish in self._finishers.items():
            self._results[index] = finish()
        return self._results

    def commit_state(self, rule: Rule, others: Gradients) -> None:
        """Let the rule remember this round, if its gradients and `others` were all finite."""
        if not self.round.staged:
            return
        rest = [
            each.coalesce().values() if each.is_sparse else each
            for each in others
            if each is not None
        ]
        finite = all(bool(each.isfinite().all()) for each in (*self._checks, *rest))
        if self.shards is not None:
            finite = self.shards.on_all_ranks(finite)
        if finite:
            rule.state.update(self.round.staged)

    def _prepare_whole(self, rule: Rule, scope: Scope, labels: Sequence[str]) -> Callable[[], None]:
        gram = self.gram()
        if scope == "global":
            gram, names = gram.sum(0, keepdim=True), ["all"]
        elif rule.remembers_units:
            names = [labels[index] for index in self.whole_indices]
        else:
            names = [""] * len(gram)
        self._checks.append(gram)
        groups = Groups(self.round, gram.device, unit_names=names)
        if isinstance(rule, GramRule):
            per_unit = self.weights = unit_weights(rule, gram, groups)
        else:
            per_unit = gram.diagonal(0, 1, 2)

        def write() -> None:
            for bucket in self.whole:
                own = self._share_of(bucket, per_unit)
                if isinstance(rule, CoordinateRule):
                    tiles = column_tiles(bucket.columns, bucket.outputs)
                    for number, tile in enumerate(tiles):
                        self._combine(rule, tile, tile.per_line(own), (0, bucket.stream, number))
                else:
                    bucket.primitives.weighted_sum(own)

        return write

    def _share_of(self, bucket: Bucket, per_unit: Tensor) -> Tensor:
        if len(per_unit) > 1 and not self._is_one_bucket():
            position = dict(zip(self.whole_indices, itertools.count()))
            chosen = torch.tensor([position[index] for index in bucket.indices], device="cpu")
            per_unit = per_unit[chosen.to(per_unit.device, non_blocking=True)]
        return per_unit.to(bucket.primitives.device)

    def _run_rows(
        self, rule: Rule, on_rows: Callable[[Tensor, Tensor | None], None] | None
    ) -> None:
        """A block at a time, which bounds the memory and lets a CPU read each value once."""
        first, *others = self.rows
        row_count = len(first.outputs[0])
        budget = _ROW_GRAM_VALUES["cpu" if first.outputs[0].is_cpu else "accelerator"]
        block = max(1, budget // len(self.round.names) ** 2)
        for start in range(0, row_count, block):
            stop = min(start + block, row_count)
            gram = first.primitives.row_gram(start, stop)
            for bucket in others:
                gram += bucket.primitives.row_gram(start, stop).to(gram.device)
            if self.round.staged:
                self._checks.append(gram.sum())
            weights = None
            if isinstance(rule, GramRule):
                weights = unit_weights(rule, gram, Groups(self.round, gram.device, start + 1))
            if on_rows is not None:
                on_rows(gram, weights)
            for bucket in self.rows:
                device = bucket.primitives.device
                if weights is not None:
                    bucket.primitives.row_weighted_sum(weights.to(device), start)
                elif isinstance(rule, CoordinateRule):
                    squares = gram.diagonal(0, 1, 2).to(device)
                    tiles = row_tiles(bucket.columns, bucket.outputs, start, stop)
                    for number, tile in enumerate(tiles):
                        own = squares[tile.first : tile.first + len(tile.values[0])]
                        self._combine(rule, tile, own, (start + 1, bucket.stream, number))

    def _combine(
        self, rule: CoordinateRule, tile: Tile, squares: Tensor, stream: tuple[int, ...]
    ) -> None:
        values = tile.stacked(torch.promote_types(tile.values[0].dtype, torch.float32))
        groups = Groups(self.round, values.device, hash(stream))
        tile.store(combined_values(rule, values, squares, groups))


_ROW_GRAM_VALUES = {"cpu": 2**17, "accelerator": 2**22}


def tensors_with_rows(tensors: Sequence[Tensor], candidates: Sequence[int]) -> list[int]:
    """The tensors that hold one row per Gaussian: those with the largest leading size.

    Vectors count towards that size only if there is nothing else, as a flat table of network
    weights may be longer than the list of Gaussians.
    """
    shapes = {index: tensors[index].shape for index in candidates if tensors[index].dim()}
    leading = [shape[0] for shape in shapes.values() if len(shape) > 1]
    row_count = max(leading or [shape[0] for shape in shapes.values()], default=0)
    return [index for index, shape in shapes.items() if shape[0] == row_count]
