"""The city's ray caster: nine rays a pixel, each with a shadow ray towards the sun."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsurgery_integrations.city.camera_paths import Pinhole
from gradsurgery_integrations.city.solids import (
    MISS,
    Vector,
    corners,
    intersect,
    kernel,
    normal_at,
    sphere_span,
    to_unit,
)
from gradsurgery_integrations.city.surfaces import (
    HAZE,
    grain,
    ground_color,
    mix,
    sky_color,
    solid_color,
)

RAYS = 3  # along each side of a pixel
SUN = (0.48, -0.36, 0.80)
SHADOW_CELL = 1.0
_GROUND, _SKY = -1, -2


class RayCaster:
    """A renderer that tests each ray only against the solids whose outline covers it."""

    def __init__(
        self,
        solids: NDArray[np.void],
        ground: NDArray[np.uint8],
        horizon: Vector,
        texture: bool = True,
    ) -> None:
        self._corners, self._texture = corners(solids), texture
        radii = (float(horizon[0]), float(horizon[1]), float(horizon[2]))
        self._world = (solids, ground, radii, *_shadow_cells(self._corners, horizon))

    def render(self, camera: Pinhole) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """The picture, and the depth at each pixel's centre."""
        shape = (camera.height * RAYS, camera.width * RAYS)
        depths, hits = np.empty(shape), np.empty(shape, np.int32)
        colors = np.zeros((camera.height, camera.width, 3))
        right, down, forward = camera.rotation.T
        right, down = right / (camera.focal * RAYS), down / (camera.focal * RAYS)
        first = forward - right * (shape[1] - 1) / 2 - down * (shape[0] - 1) / 2
        rays = tuple(tuple(v.tolist()) for v in (camera.position, first, right, down))
        spread = 1 / (camera.focal * RAYS) if self._texture else np.inf
        _cast(*self._world, rays, spread, self._outlines(camera), depths, hits, colors)
        pixels = (colors * (255 / RAYS**2)).round().clip(0, 255).astype(np.uint8)
        return pixels, depths[RAYS // 2 :: RAYS, RAYS // 2 :: RAYS].astype(np.float32)

    def _outlines(self, camera: Pinhole) -> NDArray[np.int64]:
        """For each solid, the left, top, right and bottom of the rays that may meet it."""
        local = camera.to_camera(self._corners)
        low, high = local.min(axis=0), local.max(axis=0)
        # Corners behind the camera do not project; the box around them in its frame does.
        is_high = self._corners > self._corners.mean(axis=0)
        local = np.where(low[:, 2:] > 0.01, local, np.where(is_high, high, low))
        rays, limit = camera.to_pixels(local) * RAYS, (camera.width * RAYS, camera.height * RAYS)
        outlines = np.hstack([rays.min(0).clip(0, limit), np.ceil(rays.max(0)).clip(0, limit)])
        return np.asarray(outlines * (high[:, 2:] > 0), dtype=np.int64)


def _shadow_cells(
    extremes: NDArray[np.float64], horizon: Vector
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each cell of the ground, the solids that may stand between it and the sun.

    Cell (x, y) has `casters[spans[x, y, 0] : spans[x, y, 1]]`.
    """
    shape = (2 * np.array(horizon[:2]) / SHADOW_CELL).astype(int)
    on_ground = extremes[..., :2] - extremes[..., 2:] * np.array(SUN[:2]) / SUN[2]
    cells = (on_ground / SHADOW_CELL + shape / 2).astype(int)
    numbers = np.arange(shape.prod()).reshape(shape)
    covered = [
        numbers[low[0] : high[0] + 1, low[1] : high[1] + 1].ravel()
        for low, high in zip(cells.min(axis=0), cells.max(axis=0), strict=True)
    ]
    owners = np.repeat(np.arange(len(covered)), [len(cover) for cover in covered])
    flat = np.concatenate(covered)
    counts = np.bincount(flat, minlength=numbers.size)
    ends = counts.cumsum()
    spans = np.column_stack([ends - counts, ends]).reshape(*shape, 2)
    return spans, owners[np.argsort(flat, kind="stable")]


@kernel
def _along(origin: Vector, direction: Vector, t: float) -> Vector:
    return origin[0] + t * direction[0], origin[1] + t * direction[1], origin[2] + t * direction[2]


@kernel
def _direction(rays: Any, row: int, column: int) -> Vector:
    """`rays` holds the origin, the first ray, and the steps to the next column and row."""
    return _along(_along(rays[1], rays[2], column * 1.0), rays[3], row * 1.0)


@kernel
def _divide(vector: Vector, by: Vector) -> Vector:
    return vector[0] / by[0], vector[1] / by[1], vector[2] / by[2]


@kernel
def _is_sunlit(solids: Any, spans: Any, casters: Any, point: Vector) -> bool:
    on_ground = _along(point, SUN, -point[2] / SUN[2])
    x = min(max(int(on_ground[0] / SHADOW_CELL + spans.shape[0] / 2), 0), spans.shape[0] - 1)
    y = min(max(int(on_ground[1] / SHADOW_CELL + spans.shape[1] / 2), 0), spans.shape[1] - 1)
    slot, end = spans[x, y, 0], spans[x, y, 1]
    while slot < end and intersect(solids[casters[slot]], point, SUN) == MISS:
        slot += 1
    return bool(slot == end)


@kernel
def _lit(color: Vector, normal: Vector, sun: float) -> Vector:
    """Warm light from the sun and cool light from the sky."""
    sky = 0.64 + 0.04 * normal[2] + 0.05 * normal[0]
    return (
        color[0] * (0.95 * sky + 0.56 * sun),
        color[1] * (sky + 0.48 * sun),
        color[2] * (1.10 * sky + 0.34 * sun),
    )


@kernel
def _find_hits(
    solids: Any, horizon: Vector, rays: Any, outlines: Any, depths: Any, hits: Any
) -> None:
    origin = rays[0]
    for row in range(depths.shape[0]):
        for column in range(depths.shape[1]):
            direction = _direction(rays, row, column)
            to_sky = sphere_span(_divide(origin, horizon), _divide(direction, horizon))[1]
            to_ground = -origin[2] / direction[2] if direction[2] < 0.0 else MISS
            depths[row, column] = min(to_ground, to_sky)
            hits[row, column] = _GROUND if to_ground < to_sky else _SKY
    for index in range(len(solids)):
        solid = solids[index]
        for row in range(outlines[index, 1], outlines[index, 3]):
            for column in range(outlines[index, 0], outlines[index, 2]):
                depth = intersect(solid, origin, _direction(rays, row, column))
                if depth < depths[row, column]:
                    depths[row, column], hits[row, column] = depth, index


@kernel
def _cast(
    solids: Any,
    ground: Any,
    horizon: Vector,
    spans: Any,
    casters: Any,
    rays: Any,
    spread: float,
    outlines: Any,
    depths: Any,
    hits: Any,
    colors: Any,
) -> None:
    _find_hits(solids, horizon, rays, outlines, depths, hits)
    for row in range(depths.shape[0]):
        for column in range(depths.shape[1]):
            point = _along(rays[0], _direction(rays, row, column), depths[row, column])
            hit, normal = hits[row, column], (0.0, 0.0, 1.0)
            if hit == _SKY:
                color = sky_color(point)
            else:
                if hit == _GROUND:
                    color = ground_color(ground, point)
                else:
                    normal = normal_at(solids[hit], to_unit(solids[hit], point))
                    color = solid_color(solids[hit], point, normal)
                color = _along((0.0, 0.0, 0.0), color, grain(point, spread * depths[row, column]))
                sun = normal[0] * SUN[0] + normal[1] * SUN[1] + normal[2] * SUN[2]
                is_lit = sun > 0 and _is_sunlit(solids, spans, casters, _along(point, normal, 1e-3))
                # Haze depends on the place alone, so that every view agrees on a point's colour.
                x, y, _ = _divide(point, horizon)
                color = mix(_lit(color, normal, sun * is_lit), HAZE, (x * x + y * y - 0.35) / 0.65)
            for channel in range(3):
                colors[row // RAYS, column // RAYS, channel] += color[channel]
