"""Gradient diagnostics at fixed parameters. They use their own views and leave no trace."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from statistics import fmean
from typing import Any

from gradsurgery import ReconciledOptimizer, VarianceEstimator
from gradsurgery_integrations.training.randomness import Randomness
from gradsurgery_integrations.training.trainer import Trainer

_PAIRS = 16
_VIEWS_PER_REGIME = 32


def conflict_rates(trainer: Trainer) -> dict[str, float]:
    """For each tensor, the share of pairs of views whose gradients point against each other.

    A pair is two views of different regimes, or any two views where there is one regime.
    """
    optimizers = trainer.backbone.optimizers
    probe = ReconciledOptimizer(optimizers, "symmetric", "tensor", distributed="local")
    regimes = list(trainer.capture.by_regime(trainer.capture.train).values())
    rates = defaultdict(list)
    with _probing(trainer) as draw:
        for _ in range(_PAIRS):
            if len(regimes) == 1:
                pair = draw.sample(regimes[0], 2)
            else:
                pair = [draw.choice(views) for views in draw.sample(regimes, 2)]
            for _, index in probe.grouped(pair, diagnose=True):
                trainer.view_loss(index)[1].backward()
            for key, rate in probe.diagnostics().items():
                if key.startswith("conflict_rate/"):
                    rates[key.removeprefix("conflict_rate/")].append(rate)
            probe.zero_grad()
    return {tensor: fmean(values) for tensor, values in rates.items()}


def variance_split(trainer: Trainer) -> dict[str, Any] | None:
    """Gradient variance within and between the regimes. None unless there are two to compare."""
    regimes = trainer.capture.by_regime(trainer.capture.train)
    regimes = {name: views for name, views in regimes.items() if len(views) > 1}
    if len(regimes) < 2:
        return None
    estimator = VarianceEstimator({name: len(views) for name, views in regimes.items()})
    with _probing(trainer) as draw:
        for name, views in regimes.items():
            for index in draw.sample(views, min(_VIEWS_PER_REGIME, len(views))):
                trainer.view_loss(index)[1].backward()
                gradients = [parameter.grad for parameter in trainer.parameters()]
                # One broken Gaussian must not cost a finished run its outputs.
                estimator.add(name, [g if g is None else g.nan_to_num_(0, 0, 0) for g in gradients])
                trainer.optimizer.zero_grad()
    split = estimator.result()
    derived = ("one_view", "random_pair", "groups_matter", "verdict")
    return asdict(split) | {name: getattr(split, name) for name in derived}


@contextmanager
def _probing(trainer: Trainer) -> Iterator[random.Random]:
    with Randomness(trainer.steps, trainer.capture.device).active():
        yield random.Random(trainer.steps)
