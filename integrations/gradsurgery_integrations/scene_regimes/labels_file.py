"""The labels file: a table of image names and regimes."""

import csv
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path

_NAME_HEADERS = (
    "name",
    "image",
    "image name",
    "img name",
    "file",
    "filename",
    "file name",
    "path",
    "file path",
)
_LABEL_HEADERS = ("label", "regime", "group", "class")

Row = tuple[int, list[str]]  # line number, cells


def read_labels(
    path: Path, names: Sequence[str], optional: Container[int] = ()
) -> dict[int, str] | dict[int, int]:
    """Labels by index into `names`, from a UTF-8 CSV file with columns `name` and `label`.

    Only the `optional` indices may lack a row. Rows for other images are ignored, and a file of
    two columns needs no header.
    """
    table = _read_table(path, _Images(names))
    missing = [n for i, n in enumerate(names) if i not in table and not (table and i in optional)]
    if missing:
        raise ValueError(
            f"{path} has no label for {len(missing)} of {len(names)} images, such as "
            f"{missing[0]!r}; expected a header 'name,label' and a row for each image"
        )
    spellings: dict[str, str] = {}
    for label in table.values():
        if not label.isprintable():
            raise ValueError(f"{path}: the label {label[:40]!r} holds a control character")
        spellings.setdefault(_meaning(label), label.rstrip("."))
    if all(re.fullmatch(r"-?\d+(\.0*)?", meaning) for meaning in spellings):
        return {i: int(_meaning(label).partition(".")[0]) for i, label in table.items()}
    return {i: spellings[_meaning(label)] for i, label in table.items()}


class _Images:
    """An index of image names, with and without their folders and extensions."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._exact = {_normal(name): i for i, name in enumerate(names)}
        self._by_ending: dict[str, list[int]] = defaultdict(list)
        for i, name in enumerate(names):
            for ending in _endings(_normal(name).casefold()):
                self._by_ending[ending].append(i)
        self._folded = {name.casefold() for name in self._exact}

    def matching(self, cell: str) -> list[int]:
        name = _normal(cell)
        if name in self._exact:
            return [self._exact[name]]
        if name.casefold() in self._by_ending:
            return self._by_ending[name.casefold()]
        whole = (ending for ending in _endings(name.casefold()) if ending in self._folded)
        return self._by_ending.get(next(whole, ""), [])


def _meaning(label: str) -> str:
    """Spellings that must not make separate regimes get the same key."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _normal(name: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def _endings(name: str) -> list[str]:
    """`a/b.png` gives `a/b.png`, `a/b`, `b.png` and `b`."""
    parts = name.split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    return list(
        dict.fromkeys(form for tail in tails for form in (tail, posixpath.splitext(tail)[0]))
    )


def _read_table(path: Path, images: _Images) -> dict[int, str]:
    rows, name_column, label_column = _read_rows(path)
    table: dict[int, str] = {}
    for line, cells in rows:
        name, label = (cells[i] if i < len(cells) else "" for i in (name_column, label_column))
        matches = images.matching(name) if name else []
        if len(matches) > 1:
            first, second = (images.names[i] for i in matches[:2])
            raise ValueError(f"{path}, line {line}: {name!r} could be {first!r} or {second!r}")
        if matches and not label:
            raise ValueError(f"{path}, line {line}: {name!r} has an empty label")
        if matches and _meaning(table.setdefault(matches[0], label)) != _meaning(label):
            raise ValueError(
                f"{path}, line {line}: {name!r} is {label!r} here and {table[matches[0]]!r} above"
            )
    return table


def _read_rows(path: Path) -> tuple[list[Row], int, int]:
    """The rows under the header, and the columns of names and of labels."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no labels file at {path}")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        readings = [_parse(lines, delimiter) for delimiter in ",;\t|"]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a UTF-8 CSV file ({error}); save it as one") from None
    for rows in readings:
        for i, (_, cells) in enumerate(rows[:50]):
            titles = [cell.casefold().replace("_", " ").lstrip("# ") for cell in cells]
            name = next((titles.index(title) for title in _NAME_HEADERS if title in titles), None)
            label = next((titles.index(title) for title in _LABEL_HEADERS if title in titles), None)
            if name is not None and label is not None:
                return rows[i + 1 :], name, label
    rows = max(readings, key=lambda rows: sum(len(cells) > 1 for _, cells in rows))
    if any(any(cells[2:]) for _, cells in rows):
        raise ValueError(f"{path} has more than two columns; title two of them 'name' and 'label'")
    return rows, 0, 1


def _parse(lines: list[str], delimiter: str) -> list[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
