"""Make a COLMAP text file fit for pycolmap, and catch the truncations that it would accept."""

import re
from pathlib import Path
from urllib.parse import quote

_DECLARED_COUNT = re.compile(r"#\s*Number of \w+:\s*(\d+)")
_FIELDS_BEFORE_NAME = 9


def copy_records(source: Path, target: Path) -> str | None:
    """Copy the records alone, and return a complaint if the header announces more of them.

    Image names are percent-encoded, as pycolmap would stop at a space.
    """
    declared, rows = 0, 0
    has_line_pairs = source.stem == "images"  # a pose, then its observations, which may be blank
    try:
        with source.open(encoding="utf-8-sig") as lines, target.open("w", encoding="utf-8") as copy:
            for line in lines:
                row = line.strip()
                if has_line_pairs and rows % 2:
                    pass
                elif not row or row[0] == "#":
                    if match := _DECLARED_COUNT.match(row):
                        declared = int(match[1])
                    continue
                elif has_line_pairs:
                    *pose, name = row.split(maxsplit=_FIELDS_BEFORE_NAME)
                    row = " ".join([*pose, quote(name)])
                copy.write(row + "\n")
                rows += 1
            if has_line_pairs and rows % 2:  # editors drop a blank last line
                copy.write("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{source}: not UTF-8 text: {error}") from None

    found = (rows + 1) // 2 if has_line_pairs else rows
    if found >= declared:
        return None
    return (
        f"{source}: looks truncated: its header announces {declared} records and it holds {found} "
        "(if that is intended, correct the header)"
    )
