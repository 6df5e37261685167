"""The gradient of compositing, back to front over the blocks that each Gaussian coloured.

Every list entry gets a gradient record of its own. They are summed in list order afterwards, so no
result depends on the threads.
"""

import numpy as np

from gradsurgery_integrations._simd.kernels import Array, inlined, kernel, shared_range, threaded
from gradsurgery_integrations._simd.lanes import WIDTH, Lanes, absolute, at_most, splat, where
from gradsurgery_integrations._simd.memory import load, pop_lowest_bit, prefetch, store, totals
from gradsurgery_integrations.raster.layout import (
    CONIC,
    MAX_ALPHA,
    MIN_ALPHA,
    OPACITY,
    RECORD,
    TILE,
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
    centre_in_tile,
    color_of,
    offsets_to,
    pixel_offset,
    stage_alphas,
    tile_corner,
)

# The scratch canvas holds the image's gradient in its colour planes. In place of stops it holds
# that gradient's inner product with all that lies behind the current Gaussian.
_BEHIND = STOP
# What turns the sums over pixels into a gradient record.
_SUM_FACTORS = np.array([-1, -1, -0.5, -1, -0.5] + [1] * 11, np.float32)


@threaded
def differentiate_tiles(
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
        left, top = tile_corner(tile, width)
        pixels.fill(0)
        for y in range(min(TILE, height - top)):
            for x in range(min(TILE, width - left)):
                at = pixel_offset(x, y)
                d_clear = -d_alphas[top + y, left + x]
                for channel in range(3):
                    pixels[at + channel * WIDTH] = d_image[top + y, left + x, channel]
                    d_clear += d_image[top + y, left + x, channel] * background[channel]
                pixels[at + CLEAR] = drawn[at + CLEAR]
                pixels[at + _BEHIND] = drawn[at + CLEAR] * d_clear

        start = starts[tile]
        for entry in range(starts[tile + 1] - 1, start - 1, -1):
            if coloured[entry]:
                prefetch(records, RECORD * rows[max(entry - LOOKAHEAD, start)])
                record, blocks = records[rows[entry]], coloured[entry]
                stage_alphas(record, left, top, blocks, pixels)
                gradient = _peel(record, left, top, splat(entry - start), blocks, drawn, pixels)
                store(d_entries, RECORD * entry, gradient)


@inlined
def _peel(
    record: Array, left: int, top: int, position: Lanes, blocks: int, drawn: Array, pixels: Array
) -> Lanes:
    """Take the hindmost Gaussian off the tile, and return its gradient record."""
    x, y = centre_in_tile(record, left, top)
    red, green, blue = color_of(record)
    a, b, c = record[CONIC], record[CONIC + 1], record[CONIC + 2]
    zero = splat(0.0)
    d_x = d_y = d_a = d_b = d_c = d_log = d_red = d_green = d_blue = abs_x = abs_y = zero
    while blocks:
        block, blocks = pop_lowest_bit(blocks)
        at = block * BLOCK_FLOATS
        unclamped = load(pixels, at + ALPHA)
        hit = (unclamped >= MIN_ALPHA) & (position < load(drawn, at + STOP))
        alpha = where(hit, at_most(unclamped, MAX_ALPHA), 0.0)
        undo = 1.0 / (1.0 - alpha)
        clear, behind = load(pixels, at + CLEAR) * undo, load(pixels, at + _BEHIND)
        weight = alpha * clear
        by_red, by_green = load(pixels, at + RED), load(pixels, at + GREEN)
        by_blue = load(pixels, at + BLUE)
        own = where(hit, weight * (red * by_red + green * by_green + blue * by_blue), 0.0)
        store(pixels, at + CLEAR, clear)
        store(pixels, at + _BEHIND, behind + own)
        d_red += weight * by_red
        d_green += weight * by_green
        d_blue += weight * by_blue

        by_log_alpha = where(hit & (unclamped <= MAX_ALPHA), own - alpha * undo * behind, 0.0)
        dx, dy = offsets_to(x, y, block)
        along_x, along_y = by_log_alpha * dx, by_log_alpha * dy
        by_x, by_y = a * along_x + b * along_y, b * along_x + c * along_y
        d_log += by_log_alpha
        d_a += along_x * dx
        d_b += along_x * dy
        d_c += along_y * dy
        d_x += by_x
        d_y += by_y
        abs_x += absolute(by_x)
        abs_y += absolute(by_y)
    d_opacity = d_log * (np.float32(1) / record[OPACITY])
    sums = totals((d_x, d_y, d_a, d_b, d_c, d_opacity, d_red, d_green, d_blue, zero, abs_x, abs_y))
    return sums * load(_SUM_FACTORS, 0)


@kernel
def sum_entries(rows: Array, coloured: Array, d_entries: Array, d_records: Array) -> None:
    d_records.fill(0)
    for entry in range(len(rows)):
        if coloured[entry]:
            at = RECORD * rows[entry]
            store(d_records, at, load(d_records, at) + load(d_entries, RECORD * entry))
