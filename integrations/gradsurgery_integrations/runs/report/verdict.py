"""What the diagnostics say about the rule that a run used."""

from __future__ import annotations

import math
from statistics import fmean

from gradsurgery.rules.base import Rule
from gradsurgery_integrations.training.evaluation import Metrics

_PLAIN_RULES = ("sum", "mean")


def verdict(rule: Rule, metrics: Metrics) -> str:
    """What ran, and the one measurement that says how much it had to do."""
    settings, variance = metrics["settings"], metrics.get("variance")
    if settings["views_per_step"] == 1:
        ran = "This run took one view per step, so no rule ran."
        return f"{ran} With two views per step: {variance['verdict']}" if variance else ran
    ran = f"This run took {settings['views_per_step']} views per step"
    if rule.name in _PLAIN_RULES:
        ran += f" and the plain {rule.name} of their gradients, without surgery."
        return f"{ran} {variance['verdict']}" if variance else ran
    ran += f" under the rule {rule.name}."
    evidence = _conflicts(metrics) if rule.keeps("linear_when_aligned") else _lengths(metrics)
    flag = "gradsurgery compare SCENE --recipes RECIPE RECIPE:rule=sum"
    return f"{ran} {evidence} One run cannot show what the rule gained: {flag} measures that."


def _conflicts(metrics: Metrics) -> str:
    rates = [r for point in metrics["history"] for r in point.get("conflict_rate", {}).values()]
    found = f", as {fmean(rates):.0%} of the sampled pairs of tensors did" if rates else ""
    return f"It changes gradients only where they conflict{found}."


def _lengths(metrics: Metrics) -> str:
    acts = "It reweighs gradients whether or not they conflict"
    spreads = (metrics.get("variance") or {}).get("within_by_group", {})
    if not spreads or not min(spreads.values()):
        return f"{acts}."
    quiet, loud = min(spreads, key=spreads.get), max(spreads, key=spreads.get)
    ratio = math.sqrt(spreads[loud] / spreads[quiet])
    return f"{acts}. At the end, they vary {ratio:.1f} times as much in {loud} as in {quiet}."
