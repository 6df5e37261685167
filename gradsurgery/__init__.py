"""Wrap any torch optimizer, take backward passes in groups, and reconcile them by a named rule."""

from gradsurgery.functional import reconcile
from gradsurgery.optimizer import ReconciledOptimizer
from gradsurgery.rules import (
    CoordinateRule,
    GramRule,
    Groups,
    Rule,
    available_rules,
    make_rule,
    register_rule,
)
from gradsurgery.variance import VarianceEstimator, VarianceSplit

__all__ = [
    "CoordinateRule",
    "GramRule",
    "Groups",
    "ReconciledOptimizer",
    "Rule",
    "VarianceEstimator",
    "VarianceSplit",
    "available_rules",
    "make_rule",
    "reconcile",
    "register_rule",
]
