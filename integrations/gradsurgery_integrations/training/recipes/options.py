"""The check of an option's value, and the NAME=VALUE form that options are written in."""

import ast
from typing import Any


def require(name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {expected}, got {value!r}")


def parse_assignment(text: str) -> tuple[str, Any]:
    """Read NAME=VALUE, where VALUE is a Python literal, true, false, none or a bare word."""
    name, equals, value = (part.strip() for part in text.partition("="))
    require("an option", text, bool(name and equals), "written as NAME=VALUE")
    literal = value.capitalize() if value.lower() in ("true", "false", "none") else value
    try:
        return name.replace("-", "_"), ast.literal_eval(literal)
    except (ValueError, SyntaxError):
        return name.replace("-", "_"), value
