"""Trained Gaussians from a PLY in the 3DGS layout, whoever wrote it."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradsurgery_integrations.cameras.geometry.arrays import Floats
from gradsurgery_integrations.scenes.raw.foreign import refuse_stand_in
from gradsurgery_integrations.training.capture import Capture

_COLUMNS = {
    "means": ("x", "y", "z"),
    "scales": ("scale_0", "scale_1", "scale_2"),
    "quats": ("rot_0", "rot_1", "rot_2", "rot_3"),
    "opacities": ("opacity",),
    "sh0": ("f_dc_0", "f_dc_1", "f_dc_2"),
}
_HIGHER_HARMONICS = (0, 9, 24, 45)  # columns, by degree
# The first release wrote a refitted copy under the second name.
_TRAINED_PLYS = ("splats_antialiased.ply", "splats.ply")
_HEADER_BYTES = 2**14
_SURE_LOGIT = 16.0


@dataclass(frozen=True)
class SplatFile:
    """The Gaussians of a file, in its own coordinates."""

    splats: dict[str, Tensor]  # as `Backbone.export` names them; the means are float64
    antialiased: bool

    def in_frame_of(self, capture: Capture) -> dict[str, Tensor]:
        """The Gaussians in the capture's training frame, on its device."""
        means, frame = self.splats["means"].numpy(), capture.frame
        placed = self.splats | {
            "means": torch.from_numpy(frame.from_world(means - origin_within(means, capture))),
            "scales": self.splats["scales"] - math.log(frame.radius),
        }
        return {name: value.to(capture.device, torch.float32) for name, value in placed.items()}


def trained_ply(path: Path) -> Path:
    """`path` itself, or the file of a run's folder that holds its Gaussians as trained."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: give a run's folder, or a 3DGS PLY")
    if not path.is_dir():
        return path
    for name in _TRAINED_PLYS:
        if (path / name).is_file():
            return path / name
    raise FileNotFoundError(
        f"{path} has no splats.ply: give a finished run's folder, or a 3DGS PLY"
    )


def origin_within(positions: Floats, capture: Capture) -> Floats:
    """A georeferenced scene's origin, if a file's positions include it. Ours leave it out."""
    offset, origin = np.median(positions, axis=0) - capture.frame.centre, capture.scene.origin
    return origin if np.linalg.norm(offset - origin) < np.linalg.norm(offset) else np.zeros(3)


def read_splats(path: Path) -> SplatFile:
    """The file's finite Gaussians. Harmonics that are all zeros are dropped."""
    header = _header(path)
    columns = _vertices(path)
    missing = [name for names in _COLUMNS.values() for name in names if name not in columns]
    if missing:
        raise ValueError(f"{path} holds no 3D Gaussians: its vertices lack {', '.join(missing)}")
    higher = sum(name.startswith("f_rest_") for name in columns)
    rest = [f"f_rest_{index}" for index in range(higher)]
    if higher not in _HIGHER_HARMONICS or not columns.keys() >= set(rest):
        raise ValueError(f"{path} has {higher} f_rest columns, where 0, 9, 24 or 45 are expected")
    count = len(columns["x"])

    def stacked(names: Any, dtype: type) -> Tensor:
        values: NDArray[Any] = np.array([columns[name] for name in names], dtype=dtype)
        return torch.from_numpy(values.reshape(len(names), count).T)

    splats = {name: stacked(names, np.float32) for name, names in _COLUMNS.items()}
    splats["means"] = stacked(_COLUMNS["means"], np.float64)
    # Converters from 8-bit formats write an infinite logit for a fully opaque Gaussian.
    splats["opacities"] = splats["opacities"].nan_to_num(math.nan, _SURE_LOGIT, -_SURE_LOGIT)
    splats["shN"] = stacked(rest, np.float32)
    finite = torch.stack([value.isfinite().all(dim=1) for value in splats.values()]).all(dim=0)
    if not finite.any():
        raise ValueError(f"{path} holds no finite Gaussian")
    splats["opacities"], splats["sh0"] = splats["opacities"][:, 0], splats["sh0"][:, None]
    harmonics = splats["shN"].reshape(count, 3, higher // 3).transpose(1, 2)
    used = next(n // 3 for n in _HIGHER_HARMONICS if not harmonics[:, n // 3 :].any())
    splats["shN"] = harmonics[:, :used]
    flagged = re.search(rb"(?im)^comment\s+SplatRenderMode:\s*mip\s*$", header) is not None
    return SplatFile({name: value[finite].contiguous() for name, value in splats.items()}, flagged)


def _header(path: Path) -> bytes:
    refuse_stand_in(path)
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES).partition(b"end_header")[0]
    if not header.startswith(b"ply"):
        raise ValueError(f"{path} is not a PLY file: give a run's folder, or a 3DGS PLY")
    if b"packed_position" in header:
        raise ValueError(f"{path} is a compressed PLY, which is not read: give a plain 3DGS PLY")
    return header


def _vertices(path: Path) -> dict[str, NDArray[Any]]:
    from trimesh.exchange.ply import load_ply  # slow to import

    with path.open("rb") as file:
        try:
            loaded = load_ply(file, fix_texture=False, skip_materials=True)
            vertex = loaded["metadata"]["_ply_raw"]["vertex"]
            count, names = vertex["length"], vertex["properties"]
            if not count:
                return {name: np.zeros(0) for name in names}
            columns = {name: np.asarray(vertex["data"][name]).reshape(count) for name in names}
            if any(column.dtype == object for column in columns.values()):
                raise ValueError("some lines lack values")
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    return columns
