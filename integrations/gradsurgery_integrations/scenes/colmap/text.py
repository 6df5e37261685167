"""A copy of a COLMAP text file that is fit for pycolmap, checked for faults that it accepts."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO
from urllib.parse import quote

_DECLARED_COUNT = re.compile(r"#\s*Number of \w+:\s*(\d+)")
_NOT_FINITE = re.compile(r"\b(nan|inf|infinity)\b", re.IGNORECASE)


def copy_records(source: Path, target: Path) -> str | None:
    """Copy the records alone, and return a complaint if the header announces more of them."""
    try:
        with source.open(encoding="utf-8-sig") as lines, target.open("w", encoding="utf-8") as copy:
            declared, found = _copy(lines, copy, source.stem)
    except UnicodeDecodeError as error:
        raise ValueError(f"{source}: not UTF-8 text: {error}") from None
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    if found >= declared:
        return None
    return (
        f"{source}: looks truncated: its header announces {declared} records and it holds {found} "
        "(if that is intended, correct the header)"
    )


def _copy(lines: Iterable[str], copy: TextIO, part: str) -> tuple[int, int]:
    declared = found = 0
    rows = enumerate(map(str.strip, lines), start=1)
    for number, row in rows:
        if not row or row[0] == "#":
            if match := _DECLARED_COUNT.match(row):
                declared = int(match[1])
            continue
        if part == "images":  # editors drop the last line of observations when it is blank
            row = f"{_pose(number, row)}\n{_observations(*next(rows, (number + 1, '')))}"
        elif part != "points3D":
            _require_finite(number, row)
        copy.write(row + "\n")
        found += 1
    return declared, found


def _pose(number: int, row: str) -> str:
    """The line with its image name percent-encoded, as pycolmap would stop at a space."""
    *fields, name = row.split(maxsplit=9)
    numbers = " ".join(fields)
    if len(fields) < 9 or "," in numbers:
        raise ValueError(
            f"line {number}: expected IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME, separated by "
            f"spaces and with decimal points; found {row!r:.80}"
        )
    _require_finite(number, numbers)
    return f"{numbers} {quote(name)}"


def _observations(number: int, row: str) -> str:
    if len(row.split()) % 3:
        raise ValueError(
            f"line {number}: truncated or misplaced: after each pose comes one line of "
            "X Y POINT3D_ID triples, or a blank one"
        )
    return row


def _require_finite(number: int, row: str) -> None:
    if match := _NOT_FINITE.search(row):
        raise ValueError(f"line {number}: {match[0]} is not finite")
