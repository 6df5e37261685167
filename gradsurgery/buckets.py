"""Columns of gradients sorted into the batches that the primitives take."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsurgery.layout import Gradients, empty_like, is_plain, make_plain
from gradsurgery.primitives import Column, Primitives, primitives_for


class Bucket:
    """Columns of one device and dtype."""

    primitives: Primitives

    def __init__(self) -> None:
        self.indices: list[int] = []
        self.columns: list[Column] = []
        self.outputs: list[Tensor] = []


class Buckets:
    """Some of a round's columns, ready for the primitives, and the way back from their outputs."""

    def __init__(
        self,
        columns: Mapping[int, Gradients],
        indices: Sequence[int],
        *,
        by_row: bool,
        in_place: bool,
        is_sharded: Callable[[int], bool] | None,
    ) -> None:
        self.indices = indices
        self._results: dict[int, Tensor] = {}
        self._finishers: dict[int, Callable[[], Tensor]] = {}
        buckets: dict[Any, Bucket] = {}
        for index in indices:
            column: Any = columns[index]
            if is_plain(column):
                output = self._results[index] = column[0] if in_place else empty_like(column[0])
            else:
                column, output, finish = make_plain(column, by_row=by_row, in_place=in_place)
                self._finishers[index] = finish
            if output.numel():
                # Copies of a parameter must get the same random draws on every rank, so they
                # never share a bucket with shards, whose sizes differ.
                key = output.device, output.dtype, is_sharded and is_sharded(index)
                if (bucket := buckets.get(key)) is None:
                    bucket = buckets[key] = Bucket()
                bucket.indices.append(index)
                bucket.columns.append(column)
                bucket.outputs.append(output)
        self.all = list(buckets.values())
        for bucket in self.all:
            bucket.primitives = primitives_for(bucket.columns, bucket.outputs)
        self._is_one = len(self.all) == 1 and len(self.all[0].indices) == len(indices)

    def gram(self, group_count: int) -> Tensor:
        """Each column's Gram matrix, in the order of `indices`."""
        if self._is_one:
            return self.all[0].primitives.gram()
        device = self.all[0].primitives.device if self.all else torch.device("cpu")
        size = len(self.indices), group_count, group_count
        gram = torch.zeros(size, dtype=torch.float64, device=device)
        for bucket in self.all:
            gram[self._positions(bucket, device)] = bucket.primitives.gram().to(device)
        return gram

    def share_of(self, bucket: Bucket, per_column: Tensor) -> Tensor:
        """A bucket's entries of a table with one for each column, or one for all."""
        if len(per_column) > 1 and not self._is_one:
            per_column = per_column[self._positions(bucket, per_column.device)]
        return per_column.to(bucket.primitives.device)

    def _positions(self, bucket: Bucket, device: torch.device) -> Tensor:
        position = {index: place for place, index in enumerate(self.indices)}
        chosen = torch.tensor([position[index] for index in bucket.indices], device="cpu")
        return chosen.to(device, non_blocking=True)

    def results(self) -> dict[int, Tensor]:
        """The outputs, once filled, each in its gradients' own form."""
        return self._results | {index: finish() for index, finish in self._finishers.items()}
