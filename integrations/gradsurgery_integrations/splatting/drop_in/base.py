"""What the drop-ins for both families of trainers do."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

from gradsurgery import ReconciledOptimizer
from gradsurgery_integrations.splatting.drop_in.rates import scale_steps
from gradsurgery_integrations.splatting.lengths import to_unit_length
from gradsurgery_integrations.splatting.step_size import late_decay, short_run_boost

RECIPES = ("default", "crossgrad")
_SPLATFACTO_NAMES = {"features_dc": "sh0", "features_rest": "shN"}


def is_paper(recipe: str, sampler_options: Mapping[str, Any]) -> bool:
    if recipe not in RECIPES:
        raise ValueError(f"unknown recipe {recipe!r}; choose from {', '.join(RECIPES)}")
    if sampler_options and recipe != "crossgrad":
        raise ValueError(
            f"{sorted(sampler_options)} would go to the sampler, which only recipe='crossgrad' "
            "has: the default trains on the view that the trainer picked"
        )
    return recipe == "crossgrad"


def paper_split(sampler_options: Mapping[str, Any]) -> dict[str, Any]:
    """The sampler's options, with the paper's split unless they ask for another."""
    labelled = "labels" in sampler_options or "patterns" in sampler_options
    return {**({} if labelled else {"method": "median"}), **sampler_options}


def reconciled_turns(surgery: ReconciledOptimizer, views: Mapping[str, Any]) -> Iterator[Any]:
    return (view for _, view in surgery.grouped(views))


class OneViewSteps:
    """The default recipe's steps: one view, a gradient of unit length, and rates for the run.

    Args:
        steps: The run's length.
        views: The number of training views.
        decay_steps: The steps over which the trainer itself lowers the positions' rate.
    """

    def __init__(
        self, optimizers: Mapping[str, Optimizer], steps: int, views: int, decay_steps: int
    ) -> None:
        if not min(steps, views, decay_steps) >= 1:
            raise ValueError(
                "expected at least one step, training view and step of decay, "
                f"found {steps}, {views} and {decay_steps}"
            )
        self._optimizers, self._views = optimizers, views
        self._steps, self._decay_steps = steps, decay_steps
        self._step = 0

    @property
    def progress(self) -> float:
        return min(self._step / self._steps, 1.0)

    def densify_from(self, start: int) -> int:
        """The stock warm-up of 500 steps would take most of a short run's time to densify."""
        return min(start, max(self._steps // 10 - 1, 0))

    def densify_until(self, start: int, end: int) -> int:
        """Gaussians that are split while the rates fall do not settle, so short runs stop early."""
        return end if end < self._steps else min(end, (start + self._steps) // 2)

    def turn(self, step: int, view: Any, scaler: Any = None) -> Iterator[Any]:
        self._step = step
        for name, optimizer in self._optimizers.items():
            scale_steps(optimizer, functools.partial(self._factor, name))
        try:
            yield view
        finally:
            parameters = _parameters(self._optimizers.values())
            to_unit_length(parameters)
            if scaler is not None:  # which is about to divide by its scale
                for parameter in parameters:
                    if parameter.grad is not None:
                        parameter.grad = scaler.scale(parameter.grad)

    def _factor(self, optimizer_name: str, group: Mapping[str, Any]) -> float:
        name = group.get("name", optimizer_name)
        name = _SPLATFACTO_NAMES.get(name, name)
        # The positions' boost rises to offset their decay, so it keeps pace with that decay.
        step = self._step * self._steps // self._decay_steps
        boost = short_run_boost(name, step, steps=self._steps, views=self._views)
        return boost * late_decay(self.progress)


def _parameters(optimizers: Iterable[Optimizer]) -> list[Any]:
    return [each for one in optimizers for group in one.param_groups for each in group["params"]]
