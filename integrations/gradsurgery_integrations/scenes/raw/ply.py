"""Initial points from a PLY file."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsurgery_integrations.scenes.raw.capture import Cloud, finite_cloud
from gradsurgery_integrations.scenes.raw.foreign import refuse_stand_in

# Only names that mean initial points: another PLY may be a mesh or a result, in another frame.
_CONVENTIONAL_NAMES = ("points3D.ply", "points3d.ply", "sparse_pc.ply", "init.ply", "input.ply")
_CONSTANT_HARMONIC = 0.28209479


def find_cloud(folder: Path) -> Cloud:
    paths = (folder / name for name in _CONVENTIONAL_NAMES)
    return next((read_ply(path) for path in paths if path.is_file()), Cloud())


def read_ply(path: Path) -> Cloud:
    from trimesh.exchange.ply import load_ply  # slow to import, and most scenes have no PLY

    refuse_stand_in(path)
    with path.open("rb") as file:
        try:
            loaded = load_ply(file, fix_texture=False, skip_materials=True)
            vertex = loaded["metadata"]["_ply_raw"]["vertex"]
            if not vertex["length"]:
                return Cloud()
            points = _columns(vertex["data"], "x", "y", "z")
            if len(points) != vertex["length"]:
                raise ValueError(f"it announces {vertex['length']} points and holds {len(points)}")
            has_colors, is_trained = (key in vertex["properties"] for key in ("red", "f_dc_0"))
            colors = _columns(vertex["data"], "red", "green", "blue") if has_colors else None
            if is_trained and not has_colors:
                harmonics = _columns(vertex["data"], "f_dc_0", "f_dc_1", "f_dc_2")
                colors = (0.5 + _CONSTANT_HARMONIC * harmonics).clip(0, 1)
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{path}: truncated or not a PLY point cloud: {error}") from None
    cloud = finite_cloud(points, _unit_colors(colors, len(points)), path)
    if is_trained:
        cloud.notes.append(
            f"{path} holds trained Gaussians, of which only positions and colours are used. "
            f"To go on training them, pass --start-from {path}."
        )
    return cloud


def _columns(data: Any, *names: str) -> NDArray[Any]:
    columns = np.column_stack([data[name] for name in names])
    if columns.dtype == object:
        raise ValueError("some lines lack values")
    return columns


def _unit_colors(colors: NDArray[Any] | None, count: int) -> NDArray[Any]:
    if colors is None:
        return np.full((count, 3), 0.5)
    colors_are_fractions = colors.dtype.kind == "f" and not (colors > 1.5).any()
    white = 1 if colors_are_fractions else 65535 if (colors > 255).any() else 255
    return np.asarray(np.nan_to_num(colors / np.float32(white)).clip(0, 1))
