"""Takes the units of conflict through a rule: whole tensors in one batch, rows in blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from gradsurgery.buckets import Buckets
from gradsurgery.participation import combined_values, unit_weights
from gradsurgery.primitives.tiles import Tile, column_tiles, row_tiles
from gradsurgery.rules import CoordinateRule, GramRule, Groups, Round, Rule


def tensors_with_rows(tensors: Sequence[Tensor | None]) -> list[int]:
    """The tensors that hold one row per Gaussian: those with the largest leading size.

    Vectors count towards that size only if there is nothing else, as a flat table of network
    weights may be longer than the list of Gaussians.
    """
    shapes = {i: each.shape for i, each in enumerate(tensors) if each is not None and each.dim()}
    leading = [shape[0] for shape in shapes.values() if len(shape) > 1]
    row_count = max(leading or [shape[0] for shape in shapes.values()], default=0)
    return [index for index, shape in shapes.items() if shape[0] == row_count]


def weigh_whole(rule: Rule, gram: Tensor, round: Round, unit_names: Sequence[str]) -> Tensor | None:
    """Each unit's weights, or None for a coordinate rule. Nothing is written yet."""
    if not isinstance(rule, GramRule):
        return None
    return unit_weights(rule, gram, Groups(round, gram.device, unit_names=unit_names))


def write_whole(
    rule: Rule, tensors: Buckets, gram: Tensor, weights: Tensor | None, round: Round
) -> None:
    for bucket in tensors.all:
        if weights is not None:
            bucket.primitives.weighted_sum(tensors.share_of(bucket, weights))
        elif isinstance(rule, CoordinateRule):
            squares = tensors.share_of(bucket, gram.diagonal(0, 1, 2))
            for number, tile in enumerate(column_tiles(bucket.columns, bucket.outputs)):
                _combine(rule, tile, tile.per_line(squares), round, (0, bucket.indices[0], number))


def reconcile_rows(
    rule: Rule, rows: Buckets, round: Round, watch: Callable[[Tensor, Tensor | None], None]
) -> None:
    """A block at a time, which bounds the memory and lets a CPU fetch each value once."""
    for start, stop in _row_blocks(rows, len(round.names)):
        gram = rows.all[0].primitives.row_gram(start, stop)
        for bucket in rows.all[1:]:
            gram += bucket.primitives.row_gram(start, stop).to(gram.device)
        weights = None
        if isinstance(rule, GramRule):
            weights = unit_weights(rule, gram, Groups(round, gram.device, stream=start + 1))
        watch(gram, weights)
        for bucket in rows.all:
            device = bucket.primitives.device
            if weights is not None:
                bucket.primitives.row_weighted_sum(weights.to(device), start)
            elif isinstance(rule, CoordinateRule):
                squares = gram.diagonal(0, 1, 2).to(device)
                for number, tile in enumerate(
                    row_tiles(bucket.columns, bucket.outputs, start, stop)
                ):
                    stream = start + 1, bucket.indices[0], number
                    _combine(rule, tile, tile.of_rows(squares), round, stream)


def _row_blocks(rows: Buckets, group_count: int) -> Iterator[tuple[int, int]]:
    if rows.all:
        sample = rows.all[0].outputs[0]
        # A CPU wants a block that stays in its cache; a GPU wants few launches.
        size = 2**15 // group_count if sample.is_cpu else 2**22 // group_count**2
        for start in range(0, len(sample), size):
            yield start, min(start + size, len(sample))


def _combine(
    rule: CoordinateRule, tile: Tile, squares: Tensor, round: Round, stream: tuple[int, ...]
) -> None:
    values = tile.stacked(torch.promote_types(tile.values[0].dtype, torch.float32))
    tile.store(combined_values(rule, values, squares, Groups(round, values.device, hash(stream))))
