"""How a long stage reports its progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Tracker = Callable[[str, int, str], AbstractContextManager[Callable[[int], None]]]
"""Takes a stage's label, total and unit, and yields a function that takes the amount done."""


def untracked(label: str, total: int, unit: str) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda done: None)
