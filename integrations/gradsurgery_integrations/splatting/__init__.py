"""Glue for Gaussian splatting trainers that render several views per step. Imports torch only."""

from gradsurgery_integrations.splatting.step_size import late_decay, scale_to_batch
from gradsurgery_integrations.splatting.strategy import MultiViewStrategy, multi_view

__all__ = ["MultiViewStrategy", "late_decay", "multi_view", "scale_to_batch"]
