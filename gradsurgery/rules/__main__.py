"""The registry as a Markdown table: `python -m gradsurgery.rules`."""

from __future__ import annotations

import inspect
import re

from gradsurgery.rules.base import LossRule, Rule
from gradsurgery.rules.registry import available_rules, make_rule


def markdown_table() -> str:
    rows = [f"| {' | '.join(_row(make_rule(name)))} |" for name in available_rules()]
    return "\n".join(["| Rule | What it does | Note |", "|---|---|---|", *rows])


def _row(rule: Rule) -> tuple[str, ...]:
    name, paper = f"`{rule.name}`", re.search(r"arXiv:([\d.]+)", rule.paper)
    if paper:
        name = f"[{name}](https://arxiv.org/abs/{paper[1]})"
    summary = (inspect.getdoc(rule) or "").splitlines()[0]
    return name, summary.split(". ")[0].rstrip(".") + ".", _note(rule)


def _note(rule: Rule) -> str:
    if isinstance(rule, LossRule):
        return "One pass"
    if rule.keeps("non_conflicting"):
        return "No conflict"
    return "No conflict, given two groups" if rule.keeps("non_conflicting_pair") else ""


if __name__ == "__main__":
    print(markdown_table())
