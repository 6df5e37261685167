"""The autograd node from screen-space records to images."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradsurgery_integrations._simd.kernels import Array, as_array, new_array
from gradsurgery_integrations.raster.binning import TileLists
from gradsurgery_integrations.raster.compositing import draw_tiles
from gradsurgery_integrations.raster.compositing_gradient import differentiate_tiles, sum_entries
from gradsurgery_integrations.raster.layout import ABSGRAD, MEAN, RECORD
from gradsurgery_integrations.raster.tiles import TILE_FLOATS


class BinnedView(NamedTuple):
    """One camera's Gaussians by tile: what its image is drawn from."""

    boxes: Array
    lists: TileLists
    pixel_counts: Array  # per list entry; zeros until drawn


class _Composite(torch.autograd.Function):
    """The node that gives colours and alphas. It takes `means2d` for the centres' gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        means2d: Tensor,
        records: Tensor,
        backgrounds: Tensor,
        binned_views: list[BinnedView],
        packed_rows: Array | None,
        width: int,
        height: int,
        absgrad: bool,
    ) -> tuple[Tensor, Tensor]:
        images, alphas = (
            new_array(len(binned_views), height, width, 3),
            new_array(len(binned_views), height, width, 1),
        )
        kept = []
        views = zip(
            binned_views, as_array(records), as_array(backgrounds), images, alphas, strict=True
        )
        for (boxes, lists, counts), table, background, image, alpha in views:
            canvas = new_array(len(lists.starts) - 1, TILE_FLOATS)
            coloured = np.zeros(len(lists.rows), np.int64)
            draw_tiles(
                table, boxes, *lists, background, canvas, coloured, counts, image, alpha[..., 0]
            )
            kept += [*lists, canvas, coloured]
        clear = torch.from_numpy(1 - alphas) if backgrounds.requires_grad else None
        # Saved as tensors, so that autograd frees them after the backward pass.
        ctx.save_for_backward(means2d, records, backgrounds, clear, *map(torch.from_numpy, kept))
        ctx.packed_rows, ctx.absgrad = packed_rows, absgrad
        return torch.from_numpy(images), torch.from_numpy(alphas)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_images: Tensor, d_alphas: Tensor) -> tuple[Tensor | None, ...]:
        means2d, records, backgrounds, clear, *kept = ctx.saved_tensors
        d_records = new_array(*records.shape)
        views = zip(
            *map(as_array, (records, backgrounds, d_images, d_alphas)), d_records, strict=True
        )
        for index, (table, background, d_image, d_alpha, d_table) in enumerate(views):
            starts, rows, canvas, coloured = map(as_array, kept[4 * index : 4 * index + 4])
            scratch, d_entries = new_array(*canvas.shape), new_array(len(rows), RECORD)
            differentiate_tiles(
                table,
                starts,
                rows,
                background,
                canvas,
                coloured,
                d_image,
                d_alpha[..., 0],
                scratch,
                d_entries,
            )
            sum_entries(rows, coloured, d_entries, d_table)
        if ctx.absgrad:
            means2d.absgrad = _column_pair(d_records, ABSGRAD, ctx.packed_rows)
        d_means2d = _column_pair(d_records, MEAN, ctx.packed_rows)
        d_backgrounds = None if clear is None else (d_images * clear).sum((1, 2))
        return d_means2d, torch.from_numpy(d_records), d_backgrounds, None, None, None, None, None


composite: Callable[..., tuple[Tensor, Tensor]] = _Composite.apply


def _column_pair(records: Array, column: int, packed_rows: Array | None) -> Tensor:
    """Two adjacent columns, shaped like means2d. They are copied as one 8-byte value per row."""
    pairs = records.view(np.int64)[..., column // 2]
    pairs = pairs.copy() if packed_rows is None else pairs.reshape(-1)[packed_rows]
    return torch.from_numpy(pairs.view(np.float32).reshape(*pairs.shape, 2))
