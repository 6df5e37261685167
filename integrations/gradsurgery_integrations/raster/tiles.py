"""A tile's pixels as the compositing kernels hold them, and a Gaussian's alpha over them.

A canvas is [tile, block, plane, pixel], so one plane of one block is one vector.
"""

import math

import numpy as np

from gradsurgery_integrations._simd.functions import exp2
from gradsurgery_integrations._simd.kernels import Array, inlined
from gradsurgery_integrations._simd.lanes import WIDTH, Lanes, splat, where
from gradsurgery_integrations._simd.memory import load, pop_lowest_bit, store
from gradsurgery_integrations.raster.layout import (
    BLOCK,
    COLOR,
    CONIC,
    MEAN,
    OPACITY,
    TILE,
    TILE_BLOCKS,
)

BLOCK_FLOATS = 6 * WIDTH
TILE_FLOATS = TILE_BLOCKS**2 * BLOCK_FLOATS
# CLEAR is transmittance. STOP is the list position that found the pixel opaque, else infinity.
RED, GREEN, BLUE, CLEAR, STOP, ALPHA = range(0, BLOCK_FLOATS, WIDTH)
LOOKAHEAD = 8  # list entries to prefetch

_TO_BASE_2 = np.float32(-0.5 / math.log(2))
_block_y, _block_x, _lane_y, _lane_x = np.indices((TILE_BLOCKS, TILE_BLOCKS, BLOCK, BLOCK))
_CENTRE_X = (BLOCK * _block_x + _lane_x + 0.5).astype(np.float32).ravel()
_CENTRE_Y = (BLOCK * _block_y + _lane_y + 0.5).astype(np.float32).ravel()


@inlined
def tile_corner(tile: int, width: int) -> tuple[int, int]:
    across = (width + TILE - 1) // TILE
    return tile % across * TILE, tile // across * TILE


@inlined
def pixel_offset(x: int, y: int) -> int:
    return (y // BLOCK * TILE_BLOCKS + x // BLOCK) * BLOCK_FLOATS + y % BLOCK * BLOCK + x % BLOCK


@inlined
def offsets_to(x: Lanes, y: Lanes, block: int) -> tuple[Lanes, Lanes]:
    """From each pixel centre of a block to a point given relative to the tile's corner."""
    return x - load(_CENTRE_X, block * WIDTH), y - load(_CENTRE_Y, block * WIDTH)


@inlined
def centre_in_tile(record: Array, left: int, top: int) -> tuple[Lanes, Lanes]:
    return splat(record[MEAN] - np.float32(left)), splat(record[MEAN + 1] - np.float32(top))


@inlined
def color_of(record: Array) -> tuple[Lanes, Lanes, Lanes]:
    return splat(record[COLOR]), splat(record[COLOR + 1]), splat(record[COLOR + 2])


@inlined
def stage_alphas(record: Array, left: int, top: int, blocks: int, pixels: Array) -> None:
    """Write a Gaussian's unclamped alpha over a set of blocks.

    A loop of its own keeps dependency chains short, so that the CPU overlaps more blocks.
    """
    x, y = centre_in_tile(record, left, top)
    a, c = record[CONIC] * _TO_BASE_2, record[CONIC + 2] * _TO_BASE_2
    b, opacity = record[CONIC + 1] * (_TO_BASE_2 + _TO_BASE_2), record[OPACITY]
    while blocks:
        block, blocks = pop_lowest_bit(blocks)
        dx, dy = offsets_to(x, y, block)
        power = dx * (a * dx + b * dy) + c * dy * dy
        store(pixels, block * BLOCK_FLOATS + ALPHA, where(power <= 0.0, opacity * exp2(power), 0.0))
