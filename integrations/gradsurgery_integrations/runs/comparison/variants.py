"""Variants: recipes with changes, written RECIPE or RECIPE:NAME=VALUE,NAME=VALUE."""

from __future__ import annotations

import math
import re
from dataclasses import fields, replace
from typing import Any, get_type_hints

from gradsurgery_integrations.training.recipes import (
    Recipe,
    named_recipe,
    parse_assignment,
    require,
)
from gradsurgery_integrations.training.settings import Budget, Settings

# The others are tested against a preset's first variant.
PRESETS = {
    "main": ("default", "vanilla", "crossgrad", "default:views_per_step=2"),
    "paper": (
        "crossgrad",
        "vanilla:budget=0.5",  # as many steps as the two-view recipes
        "vanilla",
        "two_view",
        "crossgrad:pairing=random",
        "crossgrad:pairing=active",
        "crossgrad:rule=sum",
        "crossgrad:rule=gradnorm,rule.alpha=1.5",  # as published for NYUv2
        "crossgrad:rule=cagrad",
        "crossgrad:rule=mgda",
        "crossgrad:rule=confidence_gated",
        "crossgrad:grouping=auto",
    ),
}

_TYPES = {**get_type_hints(Recipe), **get_type_hints(Budget), "budget": float}
del _TYPES["rule_options"]


def parse_variant(text: str, budget: Budget) -> Settings:
    """NAME is a field of Recipe or Budget, `rule.OPTION`, or `budget`, a factor on the renders."""
    name, _, rest = text.partition(":")
    recipe = named_recipe(name.strip())
    changes = {}
    # Values such as {"near": 2, "far": 1} have commas of their own.
    for assignment in filter(None, re.split(r",\s*(?=[\w.-]+\s*=)", rest.strip())):
        if assignment.startswith("rule."):
            options = (*recipe.rule_options, assignment.removeprefix("rule."))
            recipe = replace(recipe, rule_options=options)
        else:
            key, value = parse_assignment(assignment)
            changes[key] = _checked(key, value, text)
    share = changes.pop("budget", 1.0)
    require("budget", share, 0 < share < math.inf, "positive")
    spending = {f.name: changes.pop(f.name) for f in fields(Budget) if f.name in changes}
    budget = replace(budget, **spending)
    return Settings(
        replace(recipe, **changes), replace(budget, renders=round(budget.renders * share))
    )


def _checked(key: str, value: Any, variant: str) -> Any:
    if key not in _TYPES:
        valid = ", ".join([*_TYPES, "rule.OPTION"])
        raise ValueError(f"unknown setting {key!r} in variant {variant!r}: expected one of {valid}")
    expected = _TYPES[key]
    if expected == tuple[float, ...]:
        numbers = isinstance(value, tuple) and all(type(part) in (int, float) for part in value)
        require(f"{key} in {variant!r}", value, numbers, "numbers with commas between them")
        return value
    if type(value) is int and isinstance(0.0, expected):
        return float(value)
    fits = isinstance(value, expected) and (expected is bool or not isinstance(value, bool))
    require(
        f"{key} in {variant!r}", value, fits, f"of type {getattr(expected, '__name__', expected)}"
    )
    return value
