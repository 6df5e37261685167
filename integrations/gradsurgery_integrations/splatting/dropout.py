"""Dropout of Gaussians, for captures with so few photos that they are learnt by heart."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import dropout

_ENOUGH_VIEWS = 30
_MAX_SHARE = 0.2


def few_view_dropout(opacities: Tensor, *, views: int) -> Tensor:
    """Activated opacities for one training render, with a random share of them switched off.

    The share is a tenth for a scene with 15 training `views`, and falls to none at 30.
    """
    if not views >= 1:
        raise ValueError(f"views must be at least 1, got {views}")
    if views >= _ENOUGH_VIEWS:
        return opacities
    return dropout(opacities, _MAX_SHARE * (1 - views / _ENOUGH_VIEWS)).clamp_max(1)
