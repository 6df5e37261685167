"""Glue for Gaussian splatting trainers that render several views per step. Imports torch only."""

from gradsurgery_integrations.splatting.batches import view_batches
from gradsurgery_integrations.splatting.inria import StepViews, current_optimizer
from gradsurgery_integrations.splatting.step_size import late_decay, scale_to_batch, short_run_boost
from gradsurgery_integrations.splatting.strategy import MultiViewStrategy, multi_view

__all__ = [
    "MultiViewStrategy",
    "StepViews",
    "current_optimizer",
    "late_decay",
    "multi_view",
    "scale_to_batch",
    "short_run_boost",
    "view_batches",
]
