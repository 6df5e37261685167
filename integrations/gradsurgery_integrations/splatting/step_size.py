"""Opt-in changes to Adam's step size. Nothing else in the library touches a learning rate."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from torch.optim import Optimizer

_STOCK_STEPS = 30_000
_STEPS_PER_VIEW_PAIR = 10  # with few views, larger steps only fit those views more closely
_MAX_BOOST = 4.0  # scales diverge at about twice the rate that this gives them
# Shapes lag furthest behind in a short run. Names are gsplat's, then Inria's.
_BOOST_POWERS = {
    "scales": 1.5,
    "quats": 1.5,
    "shN": 1.25,
    "sh0": 1.0,
    "scaling": 1.5,
    "rotation": 1.5,
    "f_rest": 1.25,
    "f_dc": 1.0,
}


def scale_to_batch(
    optimizers: Optimizer | Mapping[str, Optimizer] | Iterable[Optimizer],
    views: float,
    *,
    lr: bool = True,
    eps: bool = True,
    betas: bool = True,
) -> None:
    """Rescale Adam, in place, from one view per step to `views`: lr·√B, eps/√B and β^B.

    The moments then average over as many renders as before (Grendel-GS, arXiv 2406.18533).
    Call it once, before building schedulers. A trainer that sets `lr` on every step must
    multiply that by √B itself.
    """
    if not 1 <= views < math.inf:
        raise ValueError(f"views must be at least 1, got {views}")
    if isinstance(optimizers, Optimizer):
        optimizers = [optimizers]
    elif isinstance(optimizers, Mapping):
        optimizers = optimizers.values()
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if not all("betas" in group and "eps" in group for group in groups):
        raise ValueError("batch scaling is for Adam-like optimizers, which have betas and eps")
    for group in groups:
        if lr:
            for key in group.keys() & {"lr", "initial_lr"}:
                group[key] = group[key] * math.sqrt(views)
        if eps:
            group["eps"] = group["eps"] / math.sqrt(views)
        if betas:
            group["betas"] = tuple(beta**views for beta in group["betas"])


def short_run_boost(name: str, step: int, *, steps: int, views: int) -> float:
    """A factor for the learning rate of the tensor `name`, in a run of `steps` optimizer steps.

    The rates of 3DGS suit a full run: 30,000 steps, or 10·views² for a scene with under 55
    training `views`. A shorter run gets a power of √(full / steps), a longer one 1.
    That root is at most 4. Its power is 1.5 for scales and rotations, 1.25 for higher harmonics,
    1 for the base colour and 0.5 for the rest, rising from 0.5 to 2 over the run for positions.
    Use it with `late_decay`, and not with the `lr` part of `scale_to_batch`: counting steps
    already allows for the batch.
    """
    if not (steps >= 1 and views >= 1):
        raise ValueError(f"steps and views must be at least 1, got {steps} and {views}")
    full_run = min(_STOCK_STEPS, _STEPS_PER_VIEW_PAIR * views**2)
    boost = min(max(math.sqrt(full_run / steps), 1.0), _MAX_BOOST)
    if name in ("means", "xyz"):  # their stock decay would freeze them before they arrive
        return math.pow(boost, 0.5 + 1.5 * min(step / steps, 1.0))
    return math.pow(boost, _BOOST_POWERS.get(name, 0.5))


def late_decay(progress: float, final: float = 0.1, start: float = 0.6) -> float:
    """A factor for every learning rate: 1 until `start` of the run, then down to `final`.

    Large steps fit a scene quickly but leave noise, which the decay removes. For a scheduler:
    `LambdaLR(optimizer, lambda step: late_decay(step / steps))`.
    """
    if not (0 < final <= 1 and 0 <= start < 1):
        raise ValueError(f"expected 0 < final <= 1 and 0 <= start < 1, got {final} and {start}")
    return math.pow(final, min(max((progress - start) / (1 - start), 0.0), 1.0))
