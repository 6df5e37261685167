"""Applies a diff of the how-to to a trainer's source, as a reader would."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs" / "3dgs-repos.md"


def diffs_under(heading):
    section = PAGE.read_text(encoding="utf-8").split(f"# {heading}\n")[1].split("\n#")[0]
    return re.findall(r"```diff\n(.*?)```", section, re.DOTALL)


def applied(diff, source):
    """`...` stands for any lines or text, and every line shown takes the diff's indentation."""
    left, done = source.splitlines(), []
    loop, shift, gaps = [], 0, []
    for line in diff.splitlines():
        sign, text = line[0], line[1:]
        if text.strip() == "...":
            shift = shift if _indent(text) else 0
        elif sign == "+" and text.endswith(":"):
            loop.append(text)  # goes right above the next line that is shown
        elif sign == "+":
            (loop or done).append(re.sub(r"\.\.\.", lambda _, gaps=gaps: gaps.pop(0), text))
        else:
            pattern = "(.*)".join(map(re.escape, text.strip().split("...")))
            while left and not re.fullmatch(pattern, left[0].strip()):
                done.append(" " * shift + left.pop(0))
            if not left:
                raise ValueError(f"the trainer has no line like {text.strip()!r}")
            found = left.pop(0)
            gaps = list(re.fullmatch(pattern, found.strip()).groups())
            shift = _indent(text) - _indent(found)
            done += loop + [" " * shift + found] * (sign == " ")
            loop = []
    return "\n".join(done + left) + "\n"


def _indent(line):
    return len(line) - len(line.lstrip())


def with_arguments(diff, arguments):
    """The diff, with further arguments for its helper."""
    return re.sub(r"(DropIn\(.*)\)", lambda found: f"{found[1]}, {arguments})", diff)
