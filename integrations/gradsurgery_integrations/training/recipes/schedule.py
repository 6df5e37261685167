"""The 30,000-render schedule of 3DGS, fitted to any budget and number of views per step."""

from __future__ import annotations

import math
from dataclasses import dataclass

STOCK_RENDERS = 30_000


@dataclass(frozen=True)
class Schedule:
    """The milestones of a run in optimizer steps, so that recipes refine after the same renders."""

    renders: int
    views_per_step: int

    @property
    def steps(self) -> int:
        return math.ceil(self.renders / self.views_per_step)

    def scaled(self, stock_steps: float, min_renders: float = 0) -> int:
        """The counterpart of a number of steps in the stock schedule."""
        renders = max(stock_steps * self.renders / STOCK_RENDERS, min_renders)
        return max(1, round(renders / self.views_per_step))

    @property
    def refine_start(self) -> int:
        return self.scaled(500)

    @property
    def refine_stop(self) -> int:
        return self.scaled(15_000)

    @property
    def refine_every(self) -> int:
        # Statistics from a handful of views are noise, so short runs refine fewer times.
        return self.scaled(100, min_renders=min(100, self.renders / 20))

    @property
    def reset_every(self) -> int:
        # Opacities need hundreds of steps to recover from a reset, whatever the budget.
        return self.scaled(3_000, min_renders=3_000)

    def decay(self, step: int, *, fitted: bool) -> float:
        """The share of the published decay of learning rates that is done."""
        return step / self.steps if fitted else min(step / STOCK_RENDERS, 1.0)

    def sh_degree(self, step: int) -> int:
        return step // self.scaled(1_000)
