"""Tuning, timing and plots of several recipes over seeds, for the multi-task and PINN examples."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

TUNING_SEEDS = (100, 101)  # never among the seeds that are reported


@dataclass
class Training:
    """One model in training."""

    opt: torch.optim.Optimizer
    backward: Callable[[], None]
    #: The error on "validation" or "test" data.
    error: Callable[[str], float]


#: Makes a `Training` from a recipe's settings.
Setup = Callable[..., Training]


def train(setup: Setup, recipe: Mapping, seed: int, steps: int, split: str) -> np.ndarray:
    """Rows of (seconds of training so far, error), under cosine decay."""
    torch.manual_seed(seed)
    training = setup(**recipe)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(training.opt, steps)
    history, seconds = [], 0.0
    for stretch in np.array_split(range(steps), min(steps, 20)):
        start = time.perf_counter()
        for _ in stretch:
            training.backward()
            training.opt.step()
            training.opt.zero_grad()
            schedule.step()
        seconds += time.perf_counter() - start
        with torch.no_grad():
            history.append((seconds, training.error(split)))
    return np.array(history)


def tuned(setup: Setup, recipe: Mapping, choices: Mapping[str, Sequence], steps: int) -> dict:
    """The recipe with those of the `choices` that give the least validation error."""

    def error(candidate: dict) -> float:
        runs = [train(setup, candidate, seed, steps, "validation") for seed in TUNING_SEEDS]
        return np.nan_to_num(np.mean([run[-1, 1] for run in runs]), nan=np.inf)

    keys = [key for key in choices if key in recipe]
    grid = itertools.product(*(choices[key] for key in keys))
    return min(({**recipe, **dict(zip(keys, each, strict=True))} for each in grid), key=error)


def compare(
    setup: Setup, recipes: Mapping[str, Mapping], seeds: int, steps: int, title: str, out: Path
) -> dict[str, np.ndarray]:
    """Print and plot each recipe's test error and time. Returns the final errors, by seed."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds", yscale="log")
    axes.set_title(f"{title}: median and range over {seeds} seeds")
    finals = {}
    for name, recipe in recipes.items():
        seconds, errors = np.array([train(setup, recipe, s, steps, "test") for s in range(seeds)]).T
        seconds, final = np.median(seconds, axis=1), errors[-1]
        (line,) = axes.plot(seconds, np.median(errors, axis=1), label=name)
        axes.fill_between(seconds, errors.min(1), errors.max(1), color=line.get_color(), alpha=0.15)
        spread = f"{np.median(final):.3g} ({final.min():.3g} to {final.max():.3g})"
        print(f"{name:26}{spread:30}{seconds[-1]:5.1f} s   {recipe}")
        finals[name] = final
    axes.legend()
    save(figure, out)
    return finals


def save(figure: Figure, path: Path, dpi: int = 110) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=dpi)
    print(f"Wrote {path}")
