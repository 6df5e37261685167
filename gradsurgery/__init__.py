"""Wrap any torch optimizer, take backward passes in groups, and reconcile them by a named rule.

A **group** is one source of gradient: a camera regime, or a task's loss. A **round** collects one
gradient per group, a *turn* each, and leaves one reconciled gradient in `.grad`. The **rule** sees
how the groups' gradients lie to each other, and weights them. It does so apart in each **unit**,
and the **scope** says what a unit is: all parameters, a parameter group, a tensor, or one row.

>>> import torch
>>> x = torch.zeros(2, requires_grad=True)
>>> opt = ReconciledOptimizer(torch.optim.Adam([x]), rule="symmetric", scope="tensor")
>>> for name, view in opt.grouped({"near": [1.0, 0.0], "far": [-1.0, 1.0]}):
...     (x @ torch.tensor(view)).backward()
>>> x.grad
tensor([0.5000, 1.5000])
"""

from gradsurgery._engine.reconcile import reconcile
from gradsurgery._wrapper.optimizer import ReconciledOptimizer
from gradsurgery.rules import (
    CoordinateRule,
    GramRule,
    Groups,
    LossRule,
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
    "LossRule",
    "ReconciledOptimizer",
    "Rule",
    "VarianceEstimator",
    "VarianceSplit",
    "available_rules",
    "make_rule",
    "reconcile",
    "register_rule",
]
