"""Generated captures with known regimes, in metres with z up until `disguised` moves them."""

import zlib
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Shots:
    """Cameras, with the regime that each was generated in."""

    positions: np.ndarray
    forward: np.ndarray
    depths: np.ndarray
    labels: np.ndarray
    rolls: np.ndarray

    def __add__(self, other):
        return Shots(*map(np.concatenate, zip(vars(self).values(), vars(other).values())))

    def __len__(self):
        return len(self.labels)

    def labelled(self, label):
        return replace(self, labels=np.full(len(self), label))

    def moved(self, offset):
        return replace(self, positions=self.positions + offset)

    def draped(self, terrain):
        return self.moved(np.outer(terrain(self.positions), [0, 0, 1]))

    @property
    def poses(self):
        forward = self.forward / np.linalg.norm(self.forward, axis=1, keepdims=True)
        right = np.cross(forward, [0, 0, 1])
        right /= np.linalg.norm(right, axis=1, keepdims=True)
        cos, sin = np.cos(self.rolls)[:, None], np.sin(self.rolls)[:, None]
        right = cos * right + sin * np.cross(forward, right)
        poses = np.tile(np.eye(4), (len(self), 1, 1))
        poses[:, :3] = np.stack([right, np.cross(forward, right), forward, self.positions], axis=2)
        return poses


def shots(rng, positions, forward, depths):
    count = len(positions)
    depths = depths * rng.lognormal(0, 0.06, count)
    return Shots(positions, forward, depths, np.zeros(count, int), rng.normal(0, 0.02, count))


def heading(yaw, pitch):
    yaw, pitch = np.broadcast_arrays(yaw, np.radians(np.clip(pitch, -89.9, 89.9)))
    return np.stack([np.cos(yaw) * np.cos(pitch), np.sin(yaw) * np.cos(pitch), np.sin(pitch)], 1)


def along(corners, count):
    """Evenly spaced places on a polyline, and the direction of travel at each."""
    corners = np.asarray(corners, float)
    legs = np.diff(corners, axis=0)
    ends = np.concatenate([[0], np.cumsum(np.linalg.norm(legs, axis=1))])
    at = (np.arange(count) + 0.5) / count * ends[-1]
    leg = np.searchsorted(ends, at) - 1
    places = np.stack([np.interp(at, ends, corners[:, i]) for i in range(2)], axis=1)
    return places, np.arctan2(legs[leg, 1], legs[leg, 0])


def walk(rng, count, corners, depth=None):
    """Ground cameras that look ahead, to all four sides, or anywhere."""
    places, yaw = along(corners, count)
    places = places + rng.normal(0, rng.uniform(0.1, 1.5), (count, 2))
    turns = [rng.normal(0, 0.08, count), np.arange(count) * np.pi / 2, rng.uniform(0, 7, count)]
    turn = turns[rng.integers(3)]
    heights = rng.normal(1.8, rng.uniform(0.02, 0.3), count)
    forward = heading(yaw + turn, rng.normal(rng.uniform(-5, 8), rng.uniform(1, 8), count))
    depths = (depth or rng.uniform(6, 12)) * (1 + np.cos(turn) ** 2) * rng.lognormal(0, 0.25, count)
    return shots(rng, np.column_stack([places, heights]), forward, depths)


def fly(rng, count, corners, height, pitch=None):
    """Drone cameras on a path, at one height or one each."""
    places, yaw = along(corners, count)
    places = places + rng.normal(0, rng.uniform(0.2, 2), (count, 2))
    pitch = rng.choice([-90, -60, -45, -30]) if pitch is None else pitch
    heights = height + rng.normal(0, rng.uniform(0.1, 1.5), count)
    forward = heading(yaw * rng.integers(2), rng.normal(pitch, 1, count))
    return shots(rng, np.column_stack([places, heights]), forward, heights / -forward[:, 2])


def rows(length, width, count):
    """The corners of a lawnmower path."""
    ys = np.linspace(-width / 2, width / 2, count)
    return [(x * (-1) ** i, y) for i, y in enumerate(ys) for x in (-length / 2, length / 2)]


def survey(rng, count, size, height, pitch=None):
    return fly(
        rng, count, rows(size, size * rng.uniform(0.5, 1), rng.integers(3, 9)), height, pitch
    )


def facing(rng, positions, target=(0, 0, 0)):
    offsets = np.asarray(target) - positions
    distances = np.linalg.norm(offsets, axis=1)
    forward = offsets / distances[:, None] + rng.normal(0, rng.uniform(0.01, 0.07), offsets.shape)
    return shots(rng, positions, forward, distances)


def orbit(rng, count, radius, height, arc=2 * np.pi):
    ring = radius * heading(np.arange(count) / count * arc, 0) + [0, 0, height]
    return facing(rng, ring + rng.normal(0, rng.uniform(0.003, 0.03) * radius, (count, 3)))


def line(length, y=0.0):
    return [(-length / 2, y), (length / 2, y)]


def street_grid(size):
    corners = rows(size, size, 4)
    return corners + [(y, x) for x, y in corners[::-1]]


def ell(size):
    return [(-size / 2, -size / 2), (size / 2, -size / 2), (size / 2, size / 2)]


def slope(rng):
    gradient = rng.uniform(0.05, 0.3) * heading(rng.uniform(0, 7, 1), 0)[0]
    return lambda positions: positions @ gradient


def hills(rng, size):
    phase, relief = rng.uniform(0, 7, 2), rng.uniform(0.01, 0.03) * size
    return lambda positions: relief * np.sin(positions[:, :2] / size * 7 + phase).sum(axis=1)


def misregistered(rng, cameras, share):
    """Throw some cameras far off. Their label becomes -1, which is not scored."""
    lost = rng.choice(len(cameras), max(1, round(share * len(cameras))), replace=False)
    positions, forward, depths, labels, rolls = (value.copy() for value in vars(cameras).values())
    size = np.linalg.norm(cameras.positions.std(axis=0))
    positions[lost] += rng.normal(0, size, (len(lost), 3)) * rng.lognormal(0, 1, (len(lost), 1))
    depths[lost] *= rng.lognormal(0, 1.5, len(lost))
    if rng.random() < 0.5:
        forward[lost], rolls[lost] = rng.normal(size=(len(lost), 3)), rng.uniform(0, 7, len(lost))
    labels[lost] = -1
    return Shots(positions, forward, depths, labels, rolls)


def disguised(rng, poses, depths=None, points=None):
    """The same capture in a world that is rotated, scaled and shifted at random."""
    rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    rotation *= np.linalg.det(rotation)
    scale, shift = 10 ** rng.uniform(-4, 4), rng.normal(0, 1000, 3)
    poses = poses.copy()
    poses[:, :3] = rotation @ poses[:, :3]
    poses[:, :3, 3] = (poses[:, :3, 3] + shift) * scale
    return (
        poses,
        None if depths is None else depths * scale,
        None if points is None else (points @ rotation.T + shift) * scale,
    )


def agrees(found, truth):
    """The right number of regimes, in order, with 95% of each one's cameras (or all but one)."""
    wrong = [
        (found[truth == i] != i).sum() - max(1, 0.05 * (truth == i).sum())
        for i in range(truth.max() + 1)
    ]
    return found.max() == truth.max() and max(wrong) <= 0


def generate(make, seed):
    """A disguised capture of one kind: its true labels, poses and depths."""
    rng = np.random.default_rng([seed, zlib.crc32(make.__name__.encode())])
    cameras = make(rng)
    return (cameras.labels, *disguised(rng, cameras.poses, cameras.depths)[:2])
