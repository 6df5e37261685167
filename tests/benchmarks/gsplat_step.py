"""Reconciling as a share of a real two-view step, at 1M Gaussians on a GPU.

Rules take turns on one model, whose learning rates are zero so that each renders the same scene.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch

from gradsurgery_integrations.city import write_city
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.recipes import named_recipe
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings
from tests.benchmarks.reconciling import Bench
from tests.benchmarks.training_step import grow_to_cap

GAUSSIANS = 1_000_000
RULES = [("sum", None), ("symmetric", None), ("mgda", None), ("cagrad", None), ("symmetric", "row")]


def step_milliseconds(trainer, pairs):
    optimizer = trainer.optimizer
    torch.cuda.synchronize()
    start = time.perf_counter()
    for pair in pairs:
        for _, view in optimizer.grouped(pair):
            trainer.view_loss(trainer.capture.train[view])[1].backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / len(pairs)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        scene = Path(scratch) / "city"
        write_city(scene, width=1600, height=1120, aerial_views=24, street_views=16)
        capture = Capture(scene, DataOptions(device="cuda"))
        budget = Budget(renders=10_000, max_gaussians=GAUSSIANS)
        trainer = Run(capture, Settings(named_recipe("crossgrad"), budget)).trainer
        grow_to_cap(trainer, GAUSSIANS)
        for group in trainer.optimizer.param_groups:
            group["lr"] = 0.0
        pairs, times = [next(trainer.sampler) for _ in range(20)], {rule: [] for rule in RULES}
        for _ in range(6):
            for rule in RULES:
                trainer.optimizer.rule, trainer.optimizer.scope = rule
                times[rule].append(step_milliseconds(trainer, pairs))
    print(f"\n{trainer.backbone.gaussians:,} Gaussians, two 1600 x 1120 views per step")
    print("| rule | scope | step, ms | longer than with sum | reconciling alone, queued |")
    bench, plain = Bench("1M", 2, "cuda", False, 0.1), statistics.median(times[RULES[0]][1:])
    for (rule, scope), samples in times.items():
        step = statistics.median(samples[1:])
        (alone,) = bench.milliseconds([bench.grouped(rule, scope, False)], queued=True)
        shares = f"{step / plain - 1:.1%} | {alone / step:.1%}"
        print(f"| {rule} | {scope or 'default'} | {step:.2f} | {shares} |")


if __name__ == "__main__":
    main()
