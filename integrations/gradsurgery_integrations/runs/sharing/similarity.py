"""Gaussians turned, scaled and shifted as a whole."""

from __future__ import annotations

import math

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from scipy.special import lpmv
from torch import Tensor

from gradsurgery_integrations.runs.sharing.encoding import Splats
from gradsurgery_integrations.training.backbones.camera import Array


def transformed(splats: Splats, matrix: Array) -> dict[str, Tensor]:
    """The Gaussians under a 4 x 4 similarity. Cameras that move along see the same pictures."""
    scale = float(np.cbrt(np.linalg.det(matrix[:3, :3])))
    rotation = matrix[:3, :3] / scale
    x, y, z, w = Rotation.from_matrix(rotation).as_quat()
    turning = np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])
    quats, higher = splats["quats"], splats["shN"]
    count = higher.shape[1]
    return {
        **splats,
        "means": torch.from_numpy(splats["means"].numpy() @ matrix[:3, :3].T + matrix[:3, 3]),
        "scales": splats["scales"] + math.log(scale),
        "quats": quats @ quats.new_tensor(turning).T,
        "shN": higher.new_tensor(_harmonic_rotation(rotation)[:count, :count]) @ higher,
    }


def _harmonic_rotation(rotation: Array) -> Array:
    """The matrix that takes coefficients of degrees 1 to 3 to those of the turned function."""
    directions = np.random.default_rng(0).normal(size=(64, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    turned, original = _harmonics(directions @ rotation.T), _harmonics(directions)
    return np.asarray(np.linalg.lstsq(turned, original, rcond=None)[0])


def _harmonics(directions: Array) -> Array:
    """The real basis of 3DGS, but for one factor in each degree."""
    x, y, z = directions.T
    azimuth, columns = np.arctan2(y, x), []
    for degree in (1, 2, 3):
        for order in range(-degree, degree + 1):
            size = abs(order)
            wave = np.sin(size * azimuth) if order < 0 else np.cos(size * azimuth)
            weight = (2 if order else 1) / math.perm(degree + size, 2 * size)
            columns.append(math.sqrt(weight) * lpmv(size, degree, z) * wave)
    return np.stack(columns, axis=1)
