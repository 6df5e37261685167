"""The rules, one to a file. Each registers itself, so a new file is all that a new rule needs.

In the formulas, Lᵢ are the K groups' losses, gᵢ their gradients, J the gradients' matrix and g₀
their mean. Rules that look at gradients leave heads their own gradient; some authors weight those
too. Whether a rule sums or averages matters under SGD, and hardly under Adam.
"""

import importlib
import pkgutil

from gradsurgery.rules.base import (
    SCOPES,
    CoordinateRule,
    GramRule,
    LinearRule,
    LossRule,
    RandomRule,
    Rule,
    Scope,
)
from gradsurgery.rules.groups import Groups, Round
from gradsurgery.rules.registry import (
    available_rules,
    make_rule,
    register_rule,
    resolve_scope,
    rule_class,
)

__all__ = [
    "SCOPES",
    "CoordinateRule",
    "GramRule",
    "Groups",
    "LinearRule",
    "LossRule",
    "RandomRule",
    "Round",
    "Rule",
    "Scope",
    "available_rules",
    "make_rule",
    "register_rule",
    "resolve_scope",
    "rule_class",
]

for _module in pkgutil.iter_modules(__path__):
    if not _module.name.startswith("_"):
        importlib.import_module(f"{__name__}.{_module.name}")
