"""Files that are whole or absent, and say which version of their format they are."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path` and rename at the end, so that a kill leaves the old file intact."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # A failed write names no file, and torch.save buries it under an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno and not cause.filename:
            raise OSError(cause.errno, cause.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode("utf-8", errors="replace"))


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path, version: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    return versioned(path, content, version)


def versioned(path: Path, content: object, version: int) -> dict[str, Any]:
    """`content`, if it has this format version or an earlier one."""
    if not isinstance(content, dict) or "version" not in content:
        raise ValueError(f"{path} was not written by gradsurgery: it has no format version")
    if content["version"] not in range(1, version + 1):
        raise ValueError(
            f"{path} has format version {content['version']!r} and this gradsurgery reads "
            f"up to version {version}: use the release that wrote it"
        )
    return content


def require_folder(path: Path) -> None:
    """Fail now, not after training, if results cannot be written under `path`."""
    existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not existing.is_dir():
        raise FileExistsError(f"{existing} is a file, where a folder for the results is expected")
    if not os.access(existing, os.W_OK):
        raise PermissionError(f"cannot write results in {existing}")


def refuse_existing(paths: Iterable[Path], overwrite: bool) -> None:
    for path in paths:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder: choose another --out")
        if os.path.lexists(path) and not overwrite:
            raise FileExistsError(f"{path} exists: pass --overwrite, or choose another --out")
