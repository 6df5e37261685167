"""The paths of the drone and of the street camera."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gradsurgery_integrations.city.layouts import Layout

AERIAL_FIELD_OF_VIEW, STREET_FIELD_OF_VIEW = np.radians(50), np.radians(75)
ALTITUDE, EYE_LEVEL = 62.0, 2.0
GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))


@dataclass(frozen=True)
class Pinhole:
    """A pinhole in OpenCV axes whose principal point is the centre of the image."""

    name: str
    position: NDArray[np.float64]
    rotation: NDArray[np.float64]  # camera to world
    focal: float
    width: int
    height: int

    def to_camera(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        return (points - self.position) @ self.rotation

    def to_pixels(self, local: NDArray[np.float64]) -> NDArray[np.float64]:
        centre = np.array([self.width / 2, self.height / 2])
        return np.asarray(self.focal * local[..., :2] / np.maximum(local[..., 2:], 1e-3) + centre)


Path = tuple[NDArray[np.float64], NDArray[np.float64]]  # positions and viewing directions


def place_cameras(
    layout: Layout, rng: np.random.Generator, aerial: int, street: int, width: int, height: int
) -> list[Pinhole]:
    flight = (_survey if layout.is_elongated else _orbit)(layout, rng, aerial)
    cameras = []
    for kind, path, field_of_view in (
        ("aerial", flight, AERIAL_FIELD_OF_VIEW),
        ("street", _drive(layout, rng, street), STREET_FIELD_OF_VIEW),
    ):
        focal = float(max(width, height) / 2 / np.tan(field_of_view / 2))
        for index, (position, direction) in enumerate(zip(*path, strict=True)):
            name = f"{kind}/{index:04}.png"
            cameras.append(Pinhole(name, position, _upright(direction), focal, width, height))
    return cameras


def _upright(direction: NDArray[np.float64]) -> NDArray[np.float64]:
    forward = direction / np.linalg.norm(direction)
    level = np.cross(forward, (0, 0, 1))
    right = level / np.linalg.norm(level)
    return np.column_stack([right, np.cross(forward, right), forward])


def _looking_down(
    above: NDArray[np.float64], targets: NDArray[np.float64], rng: np.random.Generator
) -> Path:
    heights = ALTITUDE + rng.uniform(-3, 3, len(above))
    return np.column_stack([above, heights]), np.column_stack([targets - above, -heights])


def _orbit(layout: Layout, rng: np.random.Generator, count: int) -> Path:
    """Spread evenly over a ring around the city, looking in."""
    steps = np.arange(count)
    radii = layout.half_size[0] * np.sqrt(0.39 + 2.1 * (steps + 0.5) / max(count, 1))
    angles = steps * GOLDEN_ANGLE
    above = radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    return _looking_down(above, 0.17 * above + rng.uniform(-14, 14, (count, 2)), rng)


def _survey(layout: Layout, rng: np.random.Generator, count: int) -> Path:
    """Four lines along the city, looking obliquely at its main street."""
    line, progress = np.divmod(4 * (np.arange(count) + 0.5) / max(count, 1), 1)
    x = (2 * progress - 1) * (layout.half_size[0] - 5)
    y = np.array([-58.0, -30.0, 30.0, 58.0])[line.astype(int)]
    targets = np.column_stack([0.85 * x + rng.uniform(-30, 30, count), rng.uniform(-6, 6, count)])
    return _looking_down(np.column_stack([x, y]), targets, rng)


def _drive(layout: Layout, rng: np.random.Generator, count: int) -> Path:
    """Along each main street and back, glancing left and right."""
    headings = np.radians([0, 180] if layout.is_elongated else [0, 180, 90, 270])
    reach = layout.half_size[0] - 24
    # Starting part of the way along keeps the first view, a test view, from being an outlier.
    travelled = (len(headings) * (np.arange(count) + 0.5) / max(count, 1) + 0.25) % len(headings)
    leg, progress = np.divmod(travelled, 1)
    heading = headings[leg.astype(int)]
    ahead, aside = (2 * progress - 1) * reach, rng.uniform(-0.7, 0.3, count)
    x = ahead * np.cos(heading) - aside * np.sin(heading)
    y = ahead * np.sin(heading) + aside * np.cos(heading)
    yaw = heading + np.radians(24) * np.sin(np.arange(count) * GOLDEN_ANGLE)
    directions = np.column_stack([np.cos(yaw), np.sin(yaw), rng.uniform(0.04, 0.14, count)])
    return np.column_stack([x, y, np.full(count, EYE_LEVEL)]), directions
