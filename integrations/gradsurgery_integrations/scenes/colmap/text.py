"""COLMAP's text files: copies that are fit for pycolmap, checked for faults that it accepts."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pycolmap
from numpy.typing import NDArray

from gradsurgery_integrations.scenes.colmap.binary import POINT
from gradsurgery_integrations.scenes.raw.lens import is_panorama

Rows = Iterator[tuple[int, str]]  # line numbers and stripped lines

_DECLARED_COUNT = re.compile(r"#\s*Number of \w+:\s*(\d+)")
# As C libraries print them, such as -nan(ind) and 1.#QNAN.
_NOT_FINITE = re.compile(r"(?<!\S)[-+]?(nan\S*|inf(inity)?|1\.#\S+)(?!\S)", re.IGNORECASE)
_TOO_LARGE = "1e100"  # pycolmap reads no NaN; this fails the same checks afterwards


class TextFile:
    """One file of a text model. `complaint` is set if its header announces more than it holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.complaint: str | None = None
        self.observations: dict[int, NDArray[np.uint64]] = {}  # point ids, by image id

    def copy(self, target: Path) -> None:
        """Copy cameras, rigs, frames or poses. Observations are kept here instead."""
        with self.records() as records, target.open("w", encoding="utf-8") as copy:
            for number, row, second_row in records:
                if self.path.stem == "images":
                    row = _pose(number, row)
                    self.observations[int(row.split()[0])] = _point_ids(number + 1, second_row)
                    copy.write(row + "\n\n")
                    continue
                if self.path.stem == "cameras":
                    _require_known_model(number, row)
                copy.write(_NOT_FINITE.sub(_TOO_LARGE, row) + "\n")

    def points(self) -> NDArray[np.void]:
        """As `binary.read_points`. Tracks are not read, so it does not matter what they say."""
        with self.records() as records:
            points = np.fromiter((_point(number, row) for number, row, _ in records), POINT)
        return points.take(np.argsort(points["id"], kind="stable"))

    @contextmanager
    def records(self) -> Iterator[Iterator[tuple[int, str, str]]]:
        """Each record's line number, its line, and for an image its line of observations."""
        try:
            with self.path.open(encoding="utf-8-sig") as lines:
                yield self._records(enumerate(map(str.strip, lines), start=1))
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.path}: not UTF-8 text: {error}") from None
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{self.path}: {error}") from None

    def _records(self, rows: Rows) -> Iterator[tuple[int, str, str]]:
        declared = found = 0
        has_two_lines = self.path.stem == "images"
        for number, row in rows:
            if row and row[0] != "#":
                found += 1
                # Editors drop the last line of observations when it is blank.
                yield number, row, next(rows, (0, ""))[1] if has_two_lines else ""
            elif match := _DECLARED_COUNT.match(row):
                declared = int(match[1])
        if found < declared:
            self.complaint = (
                f"{self.path}: looks truncated: its header announces {declared} records and it "
                f"holds {found} (if that is intended, correct the header)"
            )


def _require_known_model(number: int, row: str) -> None:
    for model in row.split()[1:2]:
        if model not in pycolmap.CameraModelId.__members__:
            cause = "; it is a panorama, which has no pinhole view" if is_panorama(model) else ""
            raise ValueError(f"line {number}: unknown camera model {model!r:.40}{cause}")


def _pose(number: int, row: str) -> str:
    """The line with its image name percent-encoded, as pycolmap would stop at a space."""
    *fields, name = row.split(maxsplit=9)
    numbers = " ".join(fields)
    if len(fields) < 9 or "," in numbers:
        raise ValueError(
            f"line {number}: expected IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME, separated by "
            f"spaces and with decimal points; found {row!r:.80}"
        )
    return f"{_NOT_FINITE.sub(_TOO_LARGE, numbers)} {quote(name)}"


def _point_ids(number: int, row: str) -> NDArray[np.uint64]:
    values = row.split()
    try:
        ids = np.array(values[2::3], np.float64)
        if len(values) % 3 == 0:
            return ids[(ids >= 0) & (ids < 2**53)].astype(np.uint64)
    except ValueError:
        pass
    raise ValueError(
        f"line {number}: truncated or misplaced: after each pose comes one line of "
        "X Y POINT3D_ID triples, or a blank one"
    )


def _point(number: int, row: str) -> tuple[int, list[float], list[int]]:
    fields = row.split(maxsplit=7)[:7]
    try:
        try:
            x, y, z, *color = map(float, fields[1:])
        except ValueError:
            x, y, z, *color = (math.nan if _NOT_FINITE.match(f) else float(f) for f in fields[1:])
        red, green, blue = (int(value) if 0 <= value <= 255 else 128 for value in color)
        return int(fields[0]) % 2**64, [x, y, z], [red, green, blue]
    except ValueError:
        raise ValueError(
            f"line {number}: truncated or malformed: expected POINT3D_ID X Y Z R G B, separated "
            f"by spaces and with decimal points; found {row!r:.80}"
        ) from None
