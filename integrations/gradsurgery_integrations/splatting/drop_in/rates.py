"""Learning rates that are raised for the length of each `step()`, and stock at all other times.

So a trainer's own schedule, its schedulers and its checkpoints never see the factors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.optim import Optimizer


def scale_steps(optimizer: Optimizer, factor: Callable[[dict[str, Any]], float]) -> None:
    """From now on step each group at `factor(group)` times its rate. A later call replaces it."""
    scaled = "_rate_factor" in vars(optimizer)
    vars(optimizer)["_rate_factor"] = factor
    if scaled:
        return
    stock_step = optimizer.step

    @functools.wraps(getattr(stock_step, "__func__", stock_step))
    def step(self: Any, *arguments: Any, **options: Any) -> Any:
        rates = [(group, group["lr"]) for group in self.param_groups]
        try:
            for group, rate in rates:
                group["lr"] = rate * self._rate_factor(group)
            return stock_step(*arguments, **options)
        finally:
            for group, rate in rates:
                group["lr"] = rate

    # torch 1.12 has no step hooks. Its schedulers replace `step` too, and expect a method.
    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
