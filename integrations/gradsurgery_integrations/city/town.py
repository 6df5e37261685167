"""The buildings, parks, trees and cars that fill a street plan."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsurgery_integrations.city import solids as s
from gradsurgery_integrations.city.layouts import BLOCK, PAVEMENT, PITCH, ROAD, Layout
from gradsurgery_integrations.city.surfaces import STOREY

WALLS = np.array(
    [
        (0.72, 0.42, 0.33),
        (0.86, 0.78, 0.64),
        (0.88, 0.86, 0.81),
        (0.85, 0.68, 0.42),
        (0.60, 0.67, 0.70),
        (0.80, 0.58, 0.50),
        (0.62, 0.69, 0.58),
    ]
)
ROOFS = np.array([(0.68, 0.36, 0.26), (0.58, 0.33, 0.27), (0.36, 0.39, 0.45), (0.38, 0.55, 0.50)])
CARS = np.array([(0.78, 0.2, 0.17), (0.9, 0.9, 0.9), (0.2, 0.35, 0.65), (0.92, 0.75, 0.2)])
CROWNS = np.array([(0.30, 0.50, 0.22), (0.38, 0.55, 0.24), (0.26, 0.44, 0.25), (0.70, 0.55, 0.20)])

Point = tuple[float, float]


@dataclass
class Town:
    """The solids and parks placed so far."""

    rng: np.random.Generator
    rows: list[tuple[float, ...]] = field(default_factory=list)
    parks: list[Point] = field(default_factory=list)

    @property
    def solids(self) -> NDArray[np.void]:
        return np.array(self.rows, dtype=s.SOLID)

    def add(
        self, shape: int, surface: int, at: Point, base: float, size: s.Vector, color: Any
    ) -> None:
        halves = [length / 2 for length in size]
        self.rows.append((shape, surface, *at, base + halves[2], *halves, *color))

    def pick(self, palette: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(self.rng.choice(palette) * self.rng.uniform(0.93, 1.05))


def build_town(layout: Layout, rng: np.random.Generator) -> Town:
    town, centres = Town(rng), layout.block_centres()
    by_distance = np.argsort([np.hypot(*centre) for centre in centres], kind="stable")
    parks = {rng.choice(by_distance[:4]), rng.choice(by_distance[8:])}
    for index, centre in enumerate(centres):
        if index in parks:
            _park(town, centre)
        else:
            downtown = 1 - float(np.abs(np.array(centre) / layout.half_size).max())
            _block(town, centre, downtown)
        _kerbside(town, centre)
    for _ in range(50):
        direction = rng.normal(size=2)
        x, y = direction / np.abs(direction).max() * (layout.half_size + rng.uniform(7, 22))
        _tree(town, (x, y), rng.uniform(4.5, 7.5))
    return town


def _block(town: Town, centre: Point, downtown: float) -> None:
    rng, (x, y) = town.rng, centre
    if rng.random() < 0.45 * downtown:
        _tower(town, centre)
        return
    cut_x = BLOCK * rng.uniform(0.4, 0.6)
    for left, width in ((0, cut_x), (cut_x, BLOCK - cut_x)):
        cut_y = BLOCK * rng.uniform(0.4, 0.6)
        plots = [(0, BLOCK)] if rng.random() < 0.35 else [(0, cut_y), (cut_y, BLOCK - cut_y)]
        for front, depth in plots:
            at = (x - BLOCK / 2 + left + width / 2, y - BLOCK / 2 + front + depth / 2)
            storeys = int(rng.integers(2, 4 + round(3 * downtown)))
            _house(town, at, width - 0.02, depth - 0.02, storeys)


def _house(town: Town, at: Point, width: float, depth: float, storeys: int) -> None:
    rng, height = town.rng, storeys * STOREY + 0.5
    surface = s.RIBBON if storeys > 3 and rng.random() < 0.4 else s.MASONRY
    town.add(s.BOX, surface, at, 0, (width, depth, height), town.pick(WALLS))
    if surface == s.MASONRY and rng.random() < 0.7:
        shape = s.GABLE_X if width > depth else s.GABLE_Y
        size = (width + 0.6, depth + 0.6, 0.33 * min(width, depth))
        town.add(shape, s.TILES, at, height, size, town.pick(ROOFS))
    else:
        _roof_plant(town, at, height, min(width, depth))


def _tower(town: Town, at: Point) -> None:
    rng, podium = town.rng, 2 * STOREY + 0.5
    town.add(s.BOX, s.RIBBON, at, 0, (BLOCK, BLOCK, podium), town.pick(WALLS))
    width, depth = rng.uniform(9.5, 13, 2)
    height = int(rng.integers(4, 8)) * STOREY + 0.5
    town.add(s.BOX, s.CURTAIN, at, podium, (width, depth, height), town.pick(WALLS[[1, 2, 4]]))
    _roof_plant(town, at, podium + height, min(width, depth))


def _roof_plant(town: Town, at: Point, base: float, span: float) -> None:
    x, y = np.array(at) + town.rng.uniform(-0.18, 0.18, 2) * span
    width, depth = town.rng.uniform(0.22, 0.38, 2) * span
    town.add(s.BOX, s.PLAIN, (x, y), base, (width, depth, 1.5), (0.78, 0.78, 0.76))


def _park(town: Town, centre: Point) -> None:
    town.parks.append(centre)
    for corner in ((-1, -1), (-1, 1), (1, -1), (1, 1)):
        x, y = np.array(centre) + np.array(corner) * town.rng.uniform(4.8, 6.2, 2)
        _tree(town, (x, y), town.rng.uniform(4, 5.5))


def _kerbside(town: Town, centre: Point) -> None:
    rng = town.rng
    for outward in np.array([(1, 0), (-1, 0), (0, 1), (0, -1)]):
        along = outward[::-1]
        for slot in (-5.5, 0.0, 5.5):
            kerb = np.array(centre) + outward * (PITCH - ROAD) / 2 + along * slot
            if rng.random() < 0.22:
                x, y = kerb - outward * 0.25 * PAVEMENT
                _tree(town, (x, y), rng.uniform(2.6, 3.2))
            if rng.random() < 0.22:
                x, y = kerb + outward * 1.0
                _car(town, (x, y), runs_along_x=bool(along[0]))


def _tree(town: Town, at: Point, width: float) -> None:
    color, trunk = town.pick(CROWNS), 2.5
    town.add(s.BOX, s.PLAIN, at, 0, (0.1 * width, 0.1 * width, trunk + 0.5), (0.36, 0.27, 0.2))
    town.add(s.ELLIPSOID, s.LEAVES, at, trunk, (0.85 * width, 0.85 * width, 1.05 * width), color)
    for _ in range(2):
        x, y = np.array(at) + town.rng.uniform(-0.27, 0.27, 2) * width
        lobe = 0.62 * width
        base = trunk + town.rng.uniform(0, 0.3) * width
        town.add(s.ELLIPSOID, s.LEAVES, (x, y), base, (lobe, lobe, lobe), color * 1.08)


def _car(town: Town, at: Point, runs_along_x: bool) -> None:
    def part(surface: int, shift: float, base: float, size: s.Vector, color: Any) -> None:
        if runs_along_x:
            town.add(s.BOX, surface, (at[0] + shift, at[1]), base, size, color)
        else:
            town.add(s.BOX, surface, (at[0], at[1] + shift), base, (*size[1::-1], size[2]), color)

    paint = town.pick(CARS)
    part(s.PLAIN, 0, 0.25, (3.9, 1.6, 0.6), paint)
    part(s.CABIN, -0.2, 0.85, (2.1, 1.45, 0.5), paint)
    for axle in (-1.2, 1.2):
        part(s.PLAIN, axle, 0, (0.6, 1.66, 0.5), (0.12, 0.12, 0.13))
