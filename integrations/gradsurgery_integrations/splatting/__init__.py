"""Glue for Gaussian splatting trainers that render several views per step. Imports torch only."""

from gradsurgery_integrations.splatting.batches import view_batches
from gradsurgery_integrations.splatting.drop_in.for_gsplat import GsplatDropIn
from gradsurgery_integrations.splatting.drop_in.for_inria import InriaDropIn
from gradsurgery_integrations.splatting.drop_in.inria_exposure import with_saved_exposure
from gradsurgery_integrations.splatting.dropout import few_view_dropout
from gradsurgery_integrations.splatting.exposure.table import Exposure
from gradsurgery_integrations.splatting.inria import StepViews, current_optimizer
from gradsurgery_integrations.splatting.lengths import to_unit_length
from gradsurgery_integrations.splatting.long_axis import long_axis_halves, split_long_axis
from gradsurgery_integrations.splatting.seeding.gaps import fill_gaps
from gradsurgery_integrations.splatting.seeding.seeds import Seeds
from gradsurgery_integrations.splatting.seeding.sky import backdrop, limit_backdrop
from gradsurgery_integrations.splatting.step_size import late_decay, scale_to_batch, short_run_boost
from gradsurgery_integrations.splatting.strategy import MultiViewStrategy, multi_view

__all__ = [
    "Exposure",
    "GsplatDropIn",
    "InriaDropIn",
    "MultiViewStrategy",
    "Seeds",
    "StepViews",
    "backdrop",
    "current_optimizer",
    "few_view_dropout",
    "fill_gaps",
    "late_decay",
    "limit_backdrop",
    "long_axis_halves",
    "multi_view",
    "scale_to_batch",
    "short_run_boost",
    "split_long_axis",
    "to_unit_length",
    "view_batches",
    "with_saved_exposure",
]
