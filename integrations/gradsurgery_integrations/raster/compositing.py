"""Front-to-back alpha compositing of sorted 2D Gaussians.

A thread takes one tile, whose pixels stay in the L1 cache, and walks its list. Each Gaussian visits
only those 4x4 blocks that it reaches and that are not yet opaque.
"""

import math

import numpy as np

from gradsurgery_integrations._simd.kernels import Array, inlined, shared_range, threaded
from gradsurgery_integrations._simd.lanes import WIDTH, Lanes, at_most, count_true, splat, where
from gradsurgery_integrations._simd.memory import load, pop_lowest_bit, prefetch, store
from gradsurgery_integrations.raster.layout import (
    BLOCK,
    MAX_ALPHA,
    MIN_ALPHA,
    MIN_TRANSMITTANCE,
    RECORD,
    TILE,
    TILE_BLOCKS,
)
from gradsurgery_integrations.raster.tiles import (
    ALPHA,
    BLOCK_FLOATS,
    BLUE,
    CLEAR,
    GREEN,
    LOOKAHEAD,
    RED,
    STOP,
    color_of,
    offsets_to,
    pixel_offset,
    stage_alphas,
    tile_corner,
)

_RECHECK_EVERY = 32  # looking for opaque blocks after each Gaussian would stall the next one

# The set of blocks left of column i, and above row i.
_LEFT_OF = np.array([(2**i - 1) * 0x0101010101010101 for i in range(9)], np.uint64).view(np.int64)
_ABOVE = np.array([2 ** (8 * i) - 1 for i in range(9)], np.uint64).view(np.int64)


@threaded
def draw_tiles(
    counter: Array,
    records: Array,
    boxes: Array,
    starts: Array,
    rows: Array,
    background: Array,
    canvas: Array,
    coloured: Array,
    pixel_counts: Array,
    image: Array,
    alphas: Array,
) -> None:
    """Fill the last five arrays.

    `coloured` and `pixel_counts` come zeroed, and get each list entry's blocks and pixel count.
    """
    height, width = alphas.shape
    for tile in shared_range(counter, len(canvas), 1):
        pixels = canvas[tile]
        left, top = tile_corner(tile, width)
        _start_tile(pixels, width - left, height - top)
        start, end, still_open = starts[tile], starts[tile + 1], -1
        for entry in range(start, end):
            if (entry - start) % _RECHECK_EVERY == 0:
                still_open = _open_blocks(pixels, still_open)
                if still_open == 0:
                    break
            upcoming = rows[min(entry + LOOKAHEAD, end - 1)]
            prefetch(records, RECORD * upcoming)
            prefetch(boxes, 4 * upcoming)
            record = records[rows[entry]]
            blocks = still_open & _blocks_in(boxes[rows[entry]], left // BLOCK, top // BLOCK)
            stage_alphas(record, left, top, blocks, pixels)
            coloured[entry], pixel_counts[entry] = _blend(
                record, splat(entry - start), blocks, pixels
            )

        for y in range(min(TILE, height - top)):
            for x in range(min(TILE, width - left)):
                at = pixel_offset(x, y)
                clear = pixels[at + CLEAR]
                alphas[top + y, left + x] = np.float32(1) - clear
                for channel in range(3):
                    drawn = pixels[at + channel * WIDTH]
                    image[top + y, left + x, channel] = drawn + clear * background[channel]


@inlined
def _start_tile(pixels: Array, right: int, bottom: int) -> None:
    """Pixels beyond the image's edge count as stopped from the start."""
    pixels.fill(0)
    for block in range(TILE_BLOCKS**2):
        dx, dy = offsets_to(splat(right), splat(bottom), block)
        store(pixels, block * BLOCK_FLOATS + STOP, where((dx > 0.0) & (dy > 0.0), math.inf, 0.0))
        store(pixels, block * BLOCK_FLOATS + CLEAR, 1.0)


@inlined
def _open_blocks(pixels: Array, candidates: int) -> int:
    blocks = 0
    while candidates:
        block, candidates = pop_lowest_bit(candidates)
        blocks |= (count_true(load(pixels, block * BLOCK_FLOATS + STOP) == math.inf) > 0) << block
    return blocks


@inlined
def _blocks_in(box: Array, x: int, y: int) -> int:
    """The part of a box that lies in the tile whose first block is (x, y)."""
    columns = _LEFT_OF[min(box[2] - x, TILE_BLOCKS)] & ~_LEFT_OF[max(box[0] - x, 0)]
    return int(columns & _ABOVE[min(box[3] - y, TILE_BLOCKS)] & ~_ABOVE[max(box[1] - y, 0)])


@inlined
def _blend(record: Array, position: Lanes, blocks: int, pixels: Array) -> tuple[int, int]:
    """Lay the staged alphas behind what is drawn. Returns the blocks and pixels coloured."""
    red, green, blue = color_of(record)
    coloured = count = 0
    while blocks:
        block, blocks = pop_lowest_bit(blocks)
        at = block * BLOCK_FLOATS
        alpha, clear, stop = (
            load(pixels, at + ALPHA),
            load(pixels, at + CLEAR),
            load(pixels, at + STOP),
        )
        hit = (alpha >= MIN_ALPHA) & (position < stop)
        weight = at_most(alpha, MAX_ALPHA) * clear
        remaining = clear - weight
        store(pixels, at + STOP, where(hit & (remaining <= MIN_TRANSMITTANCE), position, stop))
        hit = hit & (remaining > MIN_TRANSMITTANCE)
        store(pixels, at + CLEAR, where(hit, remaining, clear))
        _add_where(hit, pixels, at + RED, weight, red)
        _add_where(hit, pixels, at + GREEN, weight, green)
        _add_where(hit, pixels, at + BLUE, weight, blue)
        coloured |= (count_true(hit) > 0) << block
        count += count_true(hit)
    return coloured, count


@inlined
def _add_where(hit: Lanes, pixels: Array, at: int, weight: Lanes, value: Lanes) -> None:
    before = load(pixels, at)
    store(pixels, at, where(hit, before + weight * value, before))
