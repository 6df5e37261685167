"""A COLMAP model, text or binary, opened with errors that name the file at fault."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pycolmap
from numpy.typing import NDArray

from gradsurgery_integrations.scenes.colmap.binary import (
    POINT,
    read_observations,
    read_points,
    walk,
)
from gradsurgery_integrations.scenes.colmap.text import TextFile
from gradsurgery_integrations.scenes.raw.foreign import refuse_stand_in
from gradsurgery_integrations.scenes.raw.quiet import quiet_pycolmap

_PARTS = ("cameras", "rigs", "frames", "images", "points3D")  # in the order COLMAP reads them
_OPTIONAL = ("rigs", "frames")
_FAILURES = (ValueError, IndexError, RuntimeError, MemoryError)
_REFERS_TO = {
    "rigs": ("cameras",),
    "frames": ("rigs",),
    "images": ("cameras", "frames"),
}


@dataclass(frozen=True)
class ColmapModel:
    """An open model: pycolmap's cameras and poses, and the rest as arrays."""

    files: dict[str, Path]  # the user's files, by part
    reconstruction: pycolmap.Reconstruction
    points: NDArray[np.void]  # `id`, `xyz` and `rgb`, in order of id
    observations: Iterable[tuple[int, NDArray[np.uint64]]]  # an image's id, and its points'

    @property
    def is_text(self) -> bool:
        return self.files["images"].suffix == ".txt"


def is_model(folder: Path) -> bool:
    """Whether the folder holds any part of a model, so that a missing one can be named."""
    return any(_files(folder, suffix) for suffix in (".bin", ".txt"))


def count_images(folder: Path) -> int:
    """How many images a model has. Zero if it is incomplete or broken."""
    try:
        path = _complete_files(folder)["images"]
        if path.suffix == ".bin":
            return len(walk(path).starts)
        with TextFile(path).records() as records:
            return sum(1 for _ in records)
    except (ValueError, OSError):
        return 0


def _files(folder: Path, suffix: str) -> dict[str, Path]:
    paths = {part: folder / (part + suffix) for part in _PARTS}
    return {part: path for part, path in paths.items() if os.path.isfile(path)}


def _complete_files(folder: Path) -> dict[str, Path]:
    binary, text = _files(folder, ".bin"), _files(folder, ".txt")
    is_binary = {"cameras", "images"} <= binary.keys() or len(binary) > len(text)
    files, suffix = (binary, ".bin") if is_binary else (text, ".txt")
    needed = ["cameras", "images", *(_OPTIONAL if files.keys() & _OPTIONAL else ())]
    for part in needed:
        if part not in files:
            raise FileNotFoundError(f"{folder / (part + suffix)}: missing from the COLMAP model")
    return files


def open_model(folder: Path) -> ColmapModel:
    """pycolmap is not shown the points: it refuses the tracks that converters make up for them."""
    files = _complete_files(folder)
    for path in files.values():
        refuse_stand_in(path)
    posed = {part: path for part, path in files.items() if part != "points3D"}
    if files["images"].suffix == ".txt":
        return _open_text(files, posed)
    records = {part: walk(path) for part, path in files.items()}
    points = read_points(records["points3D"]) if "points3D" in files else np.zeros(0, POINT)
    return ColmapModel(files, _read(posed, files), points, read_observations(records["images"]))


def _open_text(files: dict[str, Path], posed: dict[str, Path]) -> ColmapModel:
    texts = {part: TextFile(path) for part, path in files.items()}
    points = texts["points3D"].points() if "points3D" in files else np.zeros(0, POINT)
    with tempfile.TemporaryDirectory() as scratch:
        copies = {part: Path(scratch, path.name) for part, path in posed.items()}
        for part, copy in copies.items():
            texts[part].copy(copy)
        complaints = [text.complaint for text in texts.values() if text.complaint]
        try:
            reconstruction = _read(copies, files)
        except ValueError as error:
            raise ValueError("; ".join([str(error), *complaints])) from None
    if complaints:
        raise ValueError(complaints[0])
    return ColmapModel(files, reconstruction, points, texts["images"].observations.items())


def _read(files: dict[str, Path], originals: dict[str, Path]) -> pycolmap.Reconstruction:
    try:
        return _read_parts(files, list(files))
    except _FAILURES:
        pass
    # pycolmap does not say which file it choked on: add them one by one.
    parts: list[str] = []
    for part in files:
        parts.append(part)
        try:
            _read_parts(files, parts)
        except _FAILURES as error:
            raise ValueError(_complaint(part, originals, error)) from None
    raise ValueError(f"{originals['images'].parent}: the model changed while it was being read")


def _complaint(part: str, files: dict[str, Path], error: Exception) -> str:
    """The fault is in the file that failed to load, or in one whose records it refers to."""
    others = " or ".join(files[other].name for other in _REFERS_TO.get(part, ()) if other in files)
    suspects = f", or it refers to records that {others} lacks" if others else ""
    return f"{files[part]}: malformed{suspects} (pycolmap: {' '.join(str(error).split())})"


def _read_parts(files: dict[str, Path], parts: list[str]) -> pycolmap.Reconstruction:
    """Read the given parts, with empty files standing in for the others."""
    suffix, reconstruction = files["images"].suffix, pycolmap.Reconstruction()
    with tempfile.TemporaryDirectory() as scratch, quiet_pycolmap():
        for part in {*files, "points3D"}:
            target = Path(scratch, part + suffix)
            if part in parts:
                shutil.copyfile(files[part], target)
            else:
                target.write_bytes(bytes(8) if suffix == ".bin" else b"")
        (reconstruction.read_binary if suffix == ".bin" else reconstruction.read_text)(scratch)
    return reconstruction
