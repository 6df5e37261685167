"""Pixel counts from gsplat's tile lists, in one Triton launch and with no per-pixel memory."""
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradsurgery_integrations.raster.layout import MAX_ALPHA, MIN_ALPHA, MIN_TRANSMITTANCE

_BATCH = 16


def count_pixels(info: dict[str, Any]) -> Tensor:
    """An int32 count for each element of `info["opacities"]`."""
    means2d, conics, opacities = (
        info[key].detach().contiguous() for key in ("means2d", "conics", "opacities")
    )
    starts, rows = info["isect_offsets"].contiguous(), info["flatten_ids"]
    counts = torch.zeros_like(opacities, dtype=torch.int32)
    if len(rows) == 0:
        return counts
    down, across = starts.shape[-2:]
    with torch.cuda.device_of(counts):
        _count_tile[(starts.numel(),)](
            means2d, conics, opacities, starts, rows, counts,
            len(rows), across, down, info["width"], info["height"],
            info["tile_size"], triton.next_power_of_2(info["tile_size"] ** 2), _BATCH,
            MIN_ALPHA, MAX_ALPHA, MIN_TRANSMITTANCE,
        )  # fmt: skip
    return counts


@triton.jit(do_not_specialize=["entries", "across", "down", "width", "height"])
def _count_tile(
    means2d, conics, opacities, starts, rows, counts, entries, across, down, width, height,
    tile_size: tl.constexpr, pixels: tl.constexpr, batch: tl.constexpr,
    min_alpha: tl.constexpr, max_alpha: tl.constexpr, min_clear: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    is_last = tile + 1 == tl.num_programs(0)
    entry = tl.load(starts + tile)
    end = tl.where(is_last, entries, tl.load(starts + tl.where(is_last, tile, tile + 1)))
    pixel = tl.arange(0, pixels)
    x = tile % across * tile_size + pixel % tile_size
    y = tile // across % down * tile_size + pixel // tile_size
    clear = tl.where((pixel < tile_size * tile_size) & (x < width) & (y < height), 1.0, 0.0)
    while entry < end:
        index = entry + tl.arange(0, batch)
        listed = index < end
        row = tl.load(rows + index, listed, other=0).to(tl.int64)
        dx = tl.load(means2d + 2 * row, listed, other=0.0)[:, None] - (x + 0.5)[None, :]
        dy = tl.load(means2d + 2 * row + 1, listed, other=0.0)[:, None] - (y + 0.5)[None, :]
        a = tl.load(conics + 3 * row, listed, other=0.0)[:, None]
        b = tl.load(conics + 3 * row + 1, listed, other=0.0)[:, None]
        c = tl.load(conics + 3 * row + 2, listed, other=0.0)[:, None]
        sigma = 0.5 * (a * dx * dx + c * dy * dy) + b * dx * dy
        alpha = tl.load(opacities + row, listed, other=0.0)[:, None] * tl.exp(-sigma)
        hit = (sigma >= 0) & (alpha >= min_alpha)
        # Transmittance only falls, so a pixel that has stopped fails this test from then on.
        after = clear[None, :] * tl.cumprod(tl.where(hit, 1 - tl.minimum(alpha, max_alpha), 1.0), 0)
        found = tl.sum((hit & (after > min_clear)).to(tl.int32), 1)
        tl.atomic_add(counts + row, found, mask=listed & (found > 0))
        clear = tl.min(after, 0)
        entry = tl.where(tl.max(clear, 0) > min_clear, entry + batch, end)
