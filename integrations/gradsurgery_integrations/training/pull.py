"""How each regime's photos pull on each Gaussian, at fixed parameters."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsurgery_integrations.cameras.geometry.arrays import sample_indices
from gradsurgery_integrations.training.backbones.fitting import plain_model
from gradsurgery_integrations.training.backbones.vanilla import Vanilla
from gradsurgery_integrations.training.randomness import Randomness
from gradsurgery_integrations.training.trainer import Trainer

_VIEWS_PER_REGIME = 48
_TENSORS = ("means", "scales", "opacities", "sh0")


@dataclass(frozen=True)
class Pull:
    """For K regimes and the N Gaussians of `model`, a copy that training leaves alone."""

    model: Vanilla
    regimes: list[str]
    #: (K, N): each regime's part of the gradient's length in an average view. Zeros if unseen.
    shares: Tensor
    #: (N,): how much of the regimes' mean gradients cancels, 1 - |Σg|² / Σ|g|² and at least 0.
    conflict: Tensor


def measure_pull(trainer: Trainer) -> Pull:
    """Take gradients on training views of each regime. The trainer is not changed."""
    capture, probe = trainer.capture, copy.copy(trainer)
    regimes = capture.by_regime(capture.train)
    with Randomness(0, capture.device).active():
        probe.backbone = model = plain_model(trainer.backbone.export(), trainer.backbone.setup)
        moments = [_moments(probe, model, views) for views in regimes.values()]
    lengths = torch.stack([length for _, length in moments])  # (K, N, tensors)
    # Tensors have different units, so each counts by its own typical gradient, as under Adam.
    units = lengths.sum(dim=0).clamp_min(torch.finfo(lengths.dtype).tiny)
    means = torch.stack(
        [
            torch.cat([mean / unit[:, None] for mean, unit in zip(each, units.T, strict=True)], 1)
            for each, _ in moments
        ]
    )
    shares = (lengths / units).sum(dim=2)
    cancelled = 1 - means.sum(dim=0).square().sum(dim=1) / means.square().sum(dim=(0, 2))
    shares = (shares / shares.sum(dim=0)).nan_to_num()
    return Pull(model, list(regimes), shares, cancelled.nan_to_num().clamp(0, 1))


def _moments(probe: Trainer, model: Vanilla, views: list[int]) -> tuple[list[Tensor], Tensor]:
    """Over a sample of the views: each tensor's mean gradient, and the mean length of its rows."""
    tensors = [model.params[name] for name in _TENSORS]
    sums = [torch.zeros_like(tensor).reshape(len(tensor), -1) for tensor in tensors]
    lengths = tensors[0].new_zeros(model.gaussians, len(tensors))
    chosen = [views[position] for position in sample_indices(len(views), _VIEWS_PER_REGIME)]
    for index in chosen:
        gradients = torch.autograd.grad(probe.view_loss(index)[1], tensors)
        for column, (total, gradient) in enumerate(zip(sums, gradients, strict=True)):
            rows = gradient.nan_to_num(0, 0, 0).reshape(total.shape) / len(chosen)
            total += rows
            lengths[:, column] += rows.norm(dim=1)
    return sums, lengths
