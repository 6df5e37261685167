"""An antialiased model, for renderers that have only the screen filter of 3DGS."""

from __future__ import annotations

import math

from gradsurgery_integrations.training.backbones.fitting import for_stock_filter, plain_model
from gradsurgery_integrations.training.backbones.vanilla import Vanilla
from gradsurgery_integrations.training.evaluation import score_model
from gradsurgery_integrations.training.trainer import Trainer

_JUDGING_VIEWS = 16  # of each regime


def refit(trainer: Trainer) -> Vanilla:
    """Refitted, unless so little is thinner than a pixel that the fit loses more than it gains."""
    model = plain_model(trainer.backbone.export(), trainer.backbone.setup)
    capture, refitted = trainer.capture, for_stock_filter(model)
    regimes = capture.by_regime(capture.train).values()
    judges = [
        view for views in regimes for view in views[:: math.ceil(len(views) / _JUDGING_VIEWS)]
    ]

    def psnr(candidate: Vanilla) -> float:
        return float(score_model(capture, candidate, judges, trainer.expose)["regime_mean"]["psnr"])

    return max(plain_model(model.export(), refitted.setup), refitted, key=psnr)
