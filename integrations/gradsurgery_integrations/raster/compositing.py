"""Alpha compositing of sorted 2D Gaussians, and its gradient.

A thread takes one tile, whose pixels stay in the L1 cache, and walks its list. Each Gaussian visits
only those 4x4 blocks that it reaches and that are not yet opaque, a block being one vector. The
backward pass revisits just the blocks that the Gaussian coloured, and writes one gradient per list
entry. These are summed in list order, so no result depends on the threads.

`canvas` is [tile, block, plane, pixel]. A pixel's stop is the list position that found it opaque.
"""

import math

import numpy as np

from .layout import (
    BLOCK,
    COLOR,
    CONIC,
    MAX_ALPHA,
    MEAN,
    MIN_ALPHA,
    MIN_TRANSMITTANCE,
    OPACITY,
    RECORD,
    TILE,
    TILE_BLOCKS,
)
from .simd.functions import exp2
from .simd.kernels import Array, inlined, kernel, shared_range, threaded
from .simd.lanes import WIDTH, Lanes, absolute, at_most, count_true, splat, where
from .simd.memory import load, pop_lowest_bit, prefetch, store, totals

_PLANES = 5
_BLOCK_FLOATS = _PLANES * WIDTH
TILE_FLOATS = TILE_BLOCKS**2 * _BLOCK_FLOATS
_RED, _GREEN, _BLUE, _CLEAR, _STOP = range(0, _BLOCK_FLOATS, WIDTH)  # _CLEAR is transmittance
_BEHIND = _STOP  # the backward pass's own canvas has no stops, and keeps this there
_LOOKAHEAD = 8
_RECHECK_EVERY = 32  # checking after each Gaussian would stall the next one
_HALF_LOG2E = np.float32(-0.5 / math.log(2))

_block_y, _block_x, _lane_y, _lane_x = np.indices((TILE_BLOCKS, TILE_BLOCKS, BLOCK, BLOCK))
_CENTRE_X = (BLOCK * _block_x + _lane_x + 0.5).astype(np.float32).ravel()
_CENTRE_Y = (BLOCK * _block_y + _lane_y + 0.5).astype(np.float32).ravel()
# The set of blocks left of column i, and above row i.
_LEFT_OF = np.array([(2**i - 1) * 0x0101010101010101 for i in range(9)], np.uint64).view(np.int64)
_ABOVE = np.array([2 ** (8 * i) - 1 for i in range(9)], np.uint64).view(np.int64)
# What turns the backward pass's sums into a gradient record.
_SUM_FACTORS = np.array([-1, -1, -0.5, -1, -0.5] + [1] * 11, np.float32)


@inlined
def _corner(tile: int, width: int) -> tuple[int, int]:
    across = (width + TILE - 1) // TILE
    return tile % across * TILE, tile // across * TILE


@inlined
def _canvas_offset(x: int, y: int) -> int:
    return (y // BLOCK * TILE_BLOCKS + x // BLOCK) * _BLOCK_FLOATS + y % BLOCK * BLOCK + x % BLOCK


@inlined
def _blocks_between(before: Array, first: int, end: int) -> int:
    return before[min(end, TILE_BLOCKS)] & ~before[max(first, 0)]  # type: ignore[no-any-return]


@inlined
def _open_blocks(pixels: Array, candidates: int) -> int:
    blocks = 0
    while candidates:
        block, candidates = pop_lowest_bit(candidates)
        blocks |= (count_true(load(pixels, _STOP + block * _BLOCK_FLOATS) == math.inf) > 0) << block
    return blocks


@inlined
def _shape(record: Array, left: int, top: int) -> tuple[Lanes, ...]:
    """Centre within the tile, the conic scaled to give a base-2 exponent, and opacity."""
    x, y = record[MEAN] - np.float32(left), record[MEAN + 1] - np.float32(top)
    a, b, c = (
        record[CONIC] * _HALF_LOG2E,
        record[CONIC + 1] * _HALF_LOG2E,
        record[CONIC + 2] * _HALF_LOG2E,
    )
    return splat(x), splat(y), splat(a), splat(b + b), splat(c), splat(record[OPACITY])


@inlined
def _color(record: Array) -> tuple[Lanes, Lanes, Lanes]:
    return splat(record[COLOR]), splat(record[COLOR + 1]), splat(record[COLOR + 2])


@inlined
def _evaluate(shape: tuple[Lanes, ...], block: int) -> tuple[Lanes, ...]:
    """Over one block: offsets to the centre, unclamped alpha, and where it counts."""
    x, y, a, b, c, opacity = shape
    dx, dy = x - load(_CENTRE_X, block * WIDTH), y - load(_CENTRE_Y, block * WIDTH)
    power = dx * (a * dx + b * dy) + c * dy * dy
    alpha = opacity * exp2(power)
    return dx, dy, alpha, (power <= 0.0) & (alpha >= MIN_ALPHA)


@threaded
def composite(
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
    """Fill the last five arrays. `coloured` (zeroed) and `pixel_counts` (zeroed) are per entry."""
    height, width = alphas.shape
    for tile in shared_range(counter, len(canvas), 1):
        pixels = canvas[tile]
        left, top = _corner(tile, width)
        pixels.fill(0)
        for block in range(TILE_BLOCKS**2):
            at = block * _BLOCK_FLOATS
            centre_x, centre_y = load(_CENTRE_X, block * WIDTH), load(_CENTRE_Y, block * WIDTH)
            inside = (centre_x < width - left) & (centre_y < height - top)
            store(pixels, _STOP + at, where(inside, math.inf, 0.0))
            store(pixels, _CLEAR + at, 1.0)

        start, end, still_open = starts[tile], starts[tile + 1], -1
        block_x, block_y = left // BLOCK, top // BLOCK
        for entry in range(start, end):
            if (entry - start) % _RECHECK_EVERY == 0:
                still_open = _open_blocks(pixels, still_open)
                if still_open == 0:
                    break
            upcoming = rows[min(entry + _LOOKAHEAD, end - 1)]
            prefetch(records, RECORD * upcoming)
            prefetch(boxes, 4 * upcoming)
            box, record = boxes[rows[entry]], records[rows[entry]]
            blocks = still_open & _blocks_between(_LEFT_OF, box[0] - block_x, box[2] - block_x)
            blocks &= _blocks_between(_ABOVE, box[1] - block_y, box[3] - block_y)
            shape, (red, green, blue) = _shape(record, left, top), _color(record)
            position, reached, count = splat(entry - start), 0, 0
            while blocks:
                block, blocks = pop_lowest_bit(blocks)
                at = block * _BLOCK_FLOATS
                _, _, alpha, hit = _evaluate(shape, block)
                clear, stop = load(pixels, _CLEAR + at), load(pixels, _STOP + at)
                hit = hit & (position < stop)
                weight = at_most(alpha, MAX_ALPHA) * clear
                remaining = clear - weight
                store(
                    pixels,
                    _STOP + at,
                    where(hit & (remaining <= MIN_TRANSMITTANCE), position, stop),
                )
                hit = hit & (remaining > MIN_TRANSMITTANCE)
                store(pixels, _CLEAR + at, where(hit, remaining, clear))
                _add_where(hit, pixels, _RED + at, weight, red)
                _add_where(hit, pixels, _GREEN + at, weight, green)
                _add_where(hit, pixels, _BLUE + at, weight, blue)
                reached |= (count_true(hit) > 0) << block
                count += count_true(hit)
            coloured[entry], pixel_counts[entry] = reached, count

        for y in range(min(TILE, height - top)):
            for x in range(min(TILE, width - left)):
                at = _canvas_offset(x, y)
                through = pixels[_CLEAR + at]
                alphas[top + y, left + x] = np.float32(1) - through
                for channel in range(3):
                    image[top + y, left + x, channel] = (
                        pixels[channel * WIDTH + at] + through * background[channel]
                    )


@inlined
def _add_where(hit: Lanes, pixels: Array, at: int, weight: Lanes, value: Lanes) -> None:
    before = load(pixels, at)
    store(pixels, at, where(hit, before + weight * value, before))


@threaded
def composite_backward(
    counter: Array,
    records: Array,
    starts: Array,
    rows: Array,
    background: Array,
    canvas: Array,
    coloured: Array,
    d_image: Array,
    d_alphas: Array,
    scratch: Array,
    d_entries: Array,
) -> None:
    """Write a gradient record for each entry that coloured a pixel."""
    height, width = d_alphas.shape
    for tile in shared_range(counter, len(canvas), 1):
        drawn, pixels = canvas[tile], scratch[tile]
        left, top = _corner(tile, width)
        pixels.fill(0)
        for y in range(min(TILE, height - top)):
            for x in range(min(TILE, width - left)):
                at = _canvas_offset(x, y)
                d_clear = -d_alphas[top + y, left + x]
                for channel in range(3):
                    pixels[channel * WIDTH + at] = d_image[top + y, left + x, channel]
                    d_clear += d_image[top + y, left + x, channel] * background[channel]
                pixels[_CLEAR + at] = drawn[_CLEAR + at]
                pixels[_BEHIND + at] = drawn[_CLEAR + at] * d_clear

        start = starts[tile]
        for entry in range(starts[tile + 1] - 1, start - 1, -1):
            blocks = coloured[entry]
            if blocks == 0:
                continue
            prefetch(records, RECORD * rows[max(entry - _LOOKAHEAD, start)])
            record = records[rows[entry]]
            shape, (red, green, blue) = _shape(record, left, top), _color(record)
            a, b, c = record[CONIC], record[CONIC + 1], record[CONIC + 2]
            position = splat(entry - start)
            d_x = d_y = d_a = d_b = d_c = d_log = d_red = d_green = d_blue = abs_x = abs_y = (
                zero
            ) = splat(0.0)
            while blocks:
                block, blocks = pop_lowest_bit(blocks)
                at = block * _BLOCK_FLOATS
                dx, dy, raw, hit = _evaluate(shape, block)
                hit = hit & (position < load(drawn, _STOP + at))
                alpha = where(hit, at_most(raw, MAX_ALPHA), 0.0)
                undo = 1.0 / (1.0 - alpha)
                clear, behind = load(pixels, _CLEAR + at) * undo, load(pixels, _BEHIND + at)
                weight = alpha * clear
                by_red, by_green, by_blue = (
                    load(pixels, _RED + at),
                    load(pixels, _GREEN + at),
                    load(pixels, _BLUE + at),
                )
                own = where(hit, weight * (red * by_red + green * by_green + blue * by_blue), 0.0)
                store(pixels, _CLEAR + at, clear)
                store(pixels, _BEHIND + at, behind + own)
                d_red += weight * by_red
                d_green += weight * by_green
                d_blue += weight * by_blue

                by_log = where(hit & (raw <= MAX_ALPHA), own - alpha * undo * behind, 0.0)
                along_x, along_y = by_log * dx, by_log * dy
                by_x, by_y = a * along_x + b * along_y, b * along_x + c * along_y
                d_log += by_log
                d_a += along_x * dx
                d_b += along_x * dy
                d_c += along_y * dy
                d_x += by_x
                d_y += by_y
                abs_x += absolute(by_x)
                abs_y += absolute(by_y)
            d_opacity = d_log * (np.float32(1) / record[OPACITY])
            sums = totals(
                (d_x, d_y, d_a, d_b, d_c, d_opacity, d_red, d_green, d_blue, zero, abs_x, abs_y)
            )
            store(d_entries, RECORD * entry, sums * load(_SUM_FACTORS, 0))


@kernel
def sum_entries(rows: Array, coloured: Array, d_entries: Array, d_records: Array) -> None:
    d_records.fill(0)
    for entry in range(len(rows)):
        if coloured[entry]:
            at = RECORD * rows[entry]
            store(d_records, at, load(d_records, at) + load(d_entries, RECORD * entry))
