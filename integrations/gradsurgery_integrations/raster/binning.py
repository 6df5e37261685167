"""Per-tile lists of Gaussians, front to back."""

from typing import NamedTuple

import numpy as np

from gradsurgery_integrations._simd.kernels import Array, inlined, kernel
from gradsurgery_integrations.raster.layout import TILE, TILE_BLOCKS

# Each overlap of a Gaussian and a tile takes 80 bytes over both passes.
MAX_OVERLAPS = 2**28


class TileLists(NamedTuple):
    """Every tile's Gaussians, in one array."""

    starts: Array  # tile t owns the entries starts[t]:starts[t + 1]
    rows: Array  # each entry's Gaussian


def bin_by_tile(boxes: Array, depths: Array, width: int, height: int) -> TileLists:
    """`boxes` holds each Gaussian's half-open range of blocks (x0, y0, x1, y1); x1 = 0 is empty."""
    across, down = -(-width // TILE), -(-height // TILE)
    keys = np.empty(len(boxes), np.int64)
    corners = np.zeros((down + 1, across + 1), np.int64)
    keys = keys[: _collect(boxes, depths.view(np.int32), keys, corners)]
    starts = np.zeros(across * down + 1, np.int64)
    corners.cumsum(0).cumsum(1)[:-1, :-1].cumsum(out=starts[1:])
    if starts[-1] > MAX_OVERLAPS:
        raise ValueError(
            f"the Gaussians overlap {starts[-1]:,} tiles and the CPU rasterizer takes at most "
            f"{MAX_OVERLAPS:,}; check that scales are not far too large, or render a smaller image"
        )
    keys.sort()
    rows = np.empty(starts[-1], np.int32)
    _distribute(keys, boxes, across, starts.copy(), rows)
    return TileLists(starts, rows)


@inlined
def _tile_range(boxes: Array, row: int, axis: int) -> tuple[int, int]:
    return boxes[row, axis] // TILE_BLOCKS, (boxes[row, 2 + axis] + TILE_BLOCKS - 1) // TILE_BLOCKS


@kernel
def _collect(boxes: Array, depth_bits: Array, keys: Array, corners: Array) -> int:
    """Write sort keys, and mark box corners so that a summed-area table counts each tile's list."""
    found = 0
    for row in range(len(boxes)):
        keys[found] = np.int64(depth_bits[row]) << 32 | row  # positive floats order as integers
        found += boxes[row, 2] > 0
    for key in keys[:found]:
        x0, x1 = _tile_range(boxes, key & 0xFFFFFFFF, 0)
        y0, y1 = _tile_range(boxes, key & 0xFFFFFFFF, 1)
        corners[y0, x0] += 1
        corners[y0, x1] -= 1
        corners[y1, x0] -= 1
        corners[y1, x1] += 1
    return found


@kernel
def _distribute(keys: Array, boxes: Array, across: int, cursors: Array, rows: Array) -> None:
    for key in keys:
        row = key & 0xFFFFFFFF
        x0, x1 = _tile_range(boxes, row, 0)
        y0, y1 = _tile_range(boxes, row, 1)
        for y in range(y0, y1):
            for tile in range(y * across + x0, y * across + x1):
                rows[cursors[tile]] = row
                cursors[tile] += 1
