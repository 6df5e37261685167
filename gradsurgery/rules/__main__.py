"""The registry as a Markdown table: `python -m gradsurgery.rules`."""

from __future__ import annotations

from gradsurgery.rules.base import SCOPES, Promise, Rule
from gradsurgery.rules.registry import available_rules, make_rule

_HEADER = "Rule", "Formula", "Paper", "Options", "Scope", "Output", "Guarantees", "Cost"
_LETTERS: dict[Promise, str] = {
    "scale_equivariant": "S",
    "permutation_invariant": "P",
    "non_conflicting": "N",
    "non_conflicting_pair": "N₂",
    "linear_when_aligned": "A",
    "sync_free_pair": "G",
}


def markdown_table() -> str:
    rows = [_HEADER, ("---",) * len(_HEADER), *(_row(make_rule(n)) for n in available_rules())]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _row(rule: Rule) -> tuple[str, ...]:
    refused = "".join(f", no {scope}" for scope in SCOPES if scope not in rule.scopes)
    if len(rule.scopes) == 1:
        refused = " only"
    return (
        f"`{rule.name}`",
        rule.formula,
        rule.paper,
        ", ".join(f"`{name}={value!r}`" for name, value in rule.options.items()),
        rule.default_scope + refused,
        rule.output_scale,
        " ".join(letter for promise, letter in _LETTERS.items() if rule.keeps(promise)),
        rule.cost,
    )


if __name__ == "__main__":
    print(markdown_table())
