"""One-line remarks about a scene, for the user."""

from collections.abc import Sequence

_MOST_NAMES = 25


def named(names: Sequence[str]) -> str:
    """A list that is cut short where it would flood a terminal."""
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")
