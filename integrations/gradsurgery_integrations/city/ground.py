"""The ground, painted as a map: fields, roads, markings, pavements and parks."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from gradsurgery_integrations.city.layouts import BLOCK, PAVEMENT, PITCH, ROAD, Layout
from gradsurgery_integrations.city.solids import corners
from gradsurgery_integrations.city.surfaces import TEXELS_PER_METRE
from gradsurgery_integrations.city.town import Town

Color = tuple[int, int, int]

ASPHALT, PAINT, STONE, KERB = (98, 100, 106), (222, 220, 208), (186, 180, 170), (205, 202, 195)
LAWN, PATH, WATER = (112, 152, 84), (208, 190, 152), (92, 150, 186)
FIELDS = np.array([(120, 150, 88), (138, 160, 92), (108, 140, 86), (170, 168, 104)], np.uint8)


class _Map:
    """A picture of the ground, drawn on in metres."""

    def __init__(self, layout: Layout, rng: np.random.Generator) -> None:
        self.half = np.array(layout.horizon[:2])
        columns, rows = (self.half / 14).astype(int)
        width, height = (2 * self.half * TEXELS_PER_METRE).astype(int).tolist()
        fields = Image.fromarray(rng.choice(FIELDS, (rows, columns)))
        self.image = fields.resize((width, height), Image.Resampling.NEAREST)
        self.draw = ImageDraw.Draw(self.image)

    def box(self, x: float, y: float, width: float, depth: float) -> list[int]:
        extremes = np.array([(x - width / 2, y - depth / 2), (x + width / 2, y + depth / 2)])
        left, top, right, bottom = ((extremes + self.half) * TEXELS_PER_METRE).round().flat
        return [int(left), int(top), int(max(left, right - 1)), int(max(top, bottom - 1))]

    def fill(self, x: float, y: float, width: float, depth: float, color: Color) -> None:
        self.draw.rectangle(self.box(x, y, width, depth), color)


def paint_ground(layout: Layout, town: Town) -> NDArray[np.uint8]:
    """Rows by columns by RGB, centred on the origin."""
    ground = _Map(layout, town.rng)
    width, depth = 2 * layout.half_size + ROAD
    ground.fill(0, 0, width + 2 * PAVEMENT, depth + 2 * PAVEMENT, STONE)
    ground.fill(0, 0, width, depth, ASPHALT)
    ground.fill(0, 0, 2 * layout.horizon[0], ROAD, ASPHALT)
    ground.fill(0, 0, ROAD, 2 * layout.horizon[1], ASPHALT)
    for x, y in layout.block_centres():
        _block(ground, x, y)
    for x, y in town.parks:
        ground.fill(x, y, BLOCK, BLOCK, LAWN)
        ground.fill(x, y, BLOCK, 1.6, PATH)
        ground.fill(x, y, 1.6, BLOCK, PATH)
        ground.draw.ellipse(ground.box(x, y, 8.5, 8.5), PATH)
        ground.draw.ellipse(ground.box(x, y, 5.5, 5.5), WATER)
    _darken_around_solids(ground, town)
    return np.array(ground.image)


def _block(ground: _Map, x: float, y: float) -> None:
    side = BLOCK + 2 * PAVEMENT
    ground.draw.rounded_rectangle(
        ground.box(x, y, side, side), 1.5 * TEXELS_PER_METRE, STONE, KERB, width=2
    )
    marks = [(along, 0.0, 1.8, 0.25) for along in (-5.1, -1.7, 1.7, 5.1)]
    marks += [
        (end, across, 2.2, 0.6) for end in (-8.9, 8.9) for across in (-2.4, -1.2, 0, 1.2, 2.4)
    ]
    for road in (-PITCH / 2, PITCH / 2):
        for along, across, length, breadth in marks:
            ground.fill(x + along, y + road + across, length, breadth, PAINT)
            ground.fill(x + road + across, y + along, breadth, length, PAINT)


def _darken_around_solids(ground: _Map, town: Town) -> None:
    """Less of the sky reaches the ground beside a wall or under a tree."""
    shade = Image.new("L", ground.image.size)
    draw, extremes = ImageDraw.Draw(shade), corners(town.solids)
    for low, high in zip(extremes[0], extremes[-1], strict=True):
        if low[2] < 1:
            draw.rectangle(ground.box(*((low + high) / 2)[:2], *(high - low)[:2]), 110)
    ground.image.paste((20, 24, 32), mask=shade.filter(ImageFilter.BoxBlur(TEXELS_PER_METRE)))
