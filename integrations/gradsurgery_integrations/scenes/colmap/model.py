"""A COLMAP model, text or binary, opened with errors that name the file at fault."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pycolmap

from gradsurgery_integrations.scenes.colmap.binary import Records, walk
from gradsurgery_integrations.scenes.colmap.text import copy_records

_PARTS = ("cameras", "rigs", "frames", "images", "points3D")  # in the order COLMAP reads them
_OPTIONAL = ("rigs", "frames")
_FAILURES = (ValueError, IndexError, RuntimeError, MemoryError)
_REFERS_TO = {
    "rigs": ("cameras",),
    "frames": ("rigs",),
    "images": ("cameras", "frames"),
    "points3D": ("images",),
}


@dataclass(frozen=True)
class ColmapModel:
    """An open model: pycolmap's reconstruction, and the records to read in bulk."""

    files: dict[str, Path]  # the user's files, by part
    reconstruction: pycolmap.Reconstruction
    images: Records
    points: Records | None

    @property
    def is_text(self) -> bool:
        return self.files["images"].suffix == ".txt"


def is_model(folder: Path) -> bool:
    """Whether the folder holds any part of a model, so that a missing one can be named."""
    return any(_files(folder, suffix) for suffix in (".bin", ".txt"))


def _files(folder: Path, suffix: str) -> dict[str, Path]:
    paths = {part: folder / (part + suffix) for part in _PARTS}
    return {part: path for part, path in paths.items() if path.is_file()}


def _complete_files(folder: Path) -> dict[str, Path]:
    binary, text = _files(folder, ".bin"), _files(folder, ".txt")
    is_binary = {"cameras", "images"} <= binary.keys() or len(binary) > len(text)
    files, suffix = (binary, ".bin") if is_binary else (text, ".txt")
    needed = ["cameras", "images", *(_OPTIONAL if files.keys() & _OPTIONAL else ())]
    for part in needed:
        if part not in files:
            raise FileNotFoundError(f"{folder / (part + suffix)}: missing from the COLMAP model")
    return files


@contextmanager
def open_model(folder: Path) -> Iterator[ColmapModel]:
    files = _complete_files(folder)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if files["images"].suffix == ".txt":
            reconstruction = _read_text(files, scratch)
            reconstruction.write_binary(scratch)
            records = {part: walk(scratch / f"{part}.bin") for part in files}
        else:
            records = {part: walk(path) for part, path in files.items()}
            reconstruction = _read(files, files)
        yield ColmapModel(files, reconstruction, records["images"], records.get("points3D"))


def _read_text(files: dict[str, Path], scratch: Path) -> pycolmap.Reconstruction:
    copies = {part: scratch / path.name for part, path in files.items()}
    complaints = [c for part in files if (c := copy_records(files[part], copies[part]))]
    try:
        reconstruction = _read(copies, files)
    except ValueError as error:
        raise ValueError("; ".join([str(error), *complaints])) from None
    if complaints:
        raise ValueError(complaints[0])
    return reconstruction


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
    folder, suffix = files["images"].parent, files["images"].suffix
    if len(parts) == len(files) and "points3D" in files:
        return _read_folder(folder, suffix)
    with tempfile.TemporaryDirectory() as name:
        for part in {*files, "points3D"}:
            target = Path(name, part + suffix)
            if part in parts:
                shutil.copyfile(files[part], target)
            else:
                target.write_bytes(bytes(8) if suffix == ".bin" else b"")
        return _read_folder(Path(name), suffix)


def _read_folder(folder: Path, suffix: str) -> pycolmap.Reconstruction:
    reconstruction = pycolmap.Reconstruction()
    level = pycolmap.logging.minloglevel
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)  # it logs what it also raises
    try:
        (reconstruction.read_binary if suffix == ".bin" else reconstruction.read_text)(folder)
    finally:
        pycolmap.logging.minloglevel = level
    return reconstruction
