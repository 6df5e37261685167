"""Progress bars and tables. Users' text is never read as markup."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column, Table
from rich.text import Text

from gradsurgery_integrations.cli import printable


@contextmanager
def progress_bar(label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the amount done. A log file gets a line at every tenth."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        tenths = 0

        def log(done: int) -> None:
            nonlocal tenths
            if 10 * done // total > tenths:
                tenths = 10 * done // total
                console.print(f"{label}: {done}/{total} {unit}", soft_wrap=True)

        yield log
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn(unit),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, refresh_per_second=2, transient=True) as progress:
        task = progress.add_task(label, total=total)
        yield lambda done: progress.update(task, completed=done)


def print_notes(notes: Sequence[str], file: TextIO | None = None) -> None:
    for note in notes:
        print(printable(note), file=file, flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows under the first, as wide as they need to be so that no figure is cut."""
    console = Console(width=10_000)
    header, *body = ([Text(_spelled_in(console.encoding, cell)) for cell in row] for row in rows)
    columns = [Column(cell, justify="right" if i else "left") for i, cell in enumerate(header)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in body:
        table.add_row(*row)
    console.print(table)


def _spelled_in(encoding: str, text: str) -> str:
    """The text as it will be printed, so that columns line up where letters are escaped."""
    if not encoding.startswith("utf"):
        text = text.replace("±", "+/-")
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)
