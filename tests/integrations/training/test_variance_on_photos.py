"""The variance split's predictions, against pairs of real photos. Run with `-s` for the figures."""

import random

import pytest
import torch

from gradsurgery import ReconciledOptimizer, VarianceEstimator
from tests.integrations.training.tiny_scene import load, short_run


def test_predictions_match_the_measured_variance_of_pairs(shared_data):
    capture = load(shared_data / "courtyard", downscale=4)
    trainer = short_run(capture, "crossgrad", renders=300, cap=3000).trainer
    trainer.train_until(300)
    optimizer, draw = ReconciledOptimizer(trainer.backbone.optimizers, "mean"), random.Random(0)

    def gradient_of(views):
        optimizer.zero_grad()
        for _, index in optimizer.grouped(views):
            trainer.view_loss(index)[1].backward()
        return torch.cat(
            [each.grad.flatten() for each in trainer.parameters() if each.grad is not None]
        )

    regimes = capture.by_regime(capture.train)
    estimator = VarianceEstimator({name: len(views) for name, views in regimes.items()})
    for name, views in regimes.items():
        for index in views:
            estimator.add(name, gradient_of([index]))
    split = estimator.result()

    pairings = {
        "random_pair": lambda: draw.choices(capture.train, k=2),
        "balanced_pair": lambda: [draw.choice(views) for views in regimes.values()],
    }
    for name, pair in pairings.items():
        measured = torch.stack([gradient_of(pair()) for _ in range(400)]).var(0).sum().item()
        print(f"{name}: predicted {getattr(split, name):.4g}, measured {measured:.4g}")
        assert getattr(split, name) == pytest.approx(measured, rel=0.15)
