"""Peak memory of real training steps beyond plain accumulation's, and its growth over a run."""

import ctypes
import gc
import re
from pathlib import Path

import torch

from gradsurgery import ReconciledOptimizer
from tests.benchmarks.workloads import WORKLOADS, size_in_bytes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def in_use():
    gc.collect()
    return torch.cuda.memory_allocated() if DEVICE == "cuda" else _status("VmRSS")


def peak_of(run):
    before = in_use()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text("5")
    run()
    return _status("VmHWM") - before


def stepper(parameters, groups, rule=None, scope=None):
    optimizer = torch.optim.SGD(parameters, lr=0)
    if rule:
        optimizer = ReconciledOptimizer(optimizer, rule, scope)

    def step():
        for group, _ in optimizer.grouped(range(groups)) if rule else enumerate(range(groups)):
            for parameter in parameters:
                (parameter.sum() * (group - 0.3)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main():
    # Has glibc return every large block at once, so that resident memory is memory in use.
    ctypes.CDLL(None).mallopt(-3, 2**16)
    print("\n| 1M Gaussians | rule | scope | peak, in gradient copies | plain accumulation |")
    parameters = [torch.ones(shape, device=DEVICE, requires_grad=True) for shape in WORKLOADS["1M"]]
    cases = [
        ("sum", None),
        ("symmetric", None),
        ("mgda", None),
        ("symmetric", "row"),
        ("graddrop", None),
    ]
    for groups in (2, 8):
        plain = peak_of(stepper(parameters, groups)) / size_in_bytes("1M")
        for rule, scope in cases:
            step = stepper(parameters, groups, rule, scope)
            step()
            ours = peak_of(step) / size_in_bytes("1M")
            print(f"| K={groups} | {rule} | {scope or 'default'} | {ours:.2f} | {plain:.2f} |")

    step = stepper([torch.ones(100, 3, device=DEVICE, requires_grad=True)], 2, "gradvac")
    marks = []
    for steps in (500, 10_000):
        for _ in range(steps):
            step()
        marks.append(in_use())
    print(f"Growth over 10,000 steps: {(marks[1] - marks[0]) / 1024:.0f} KiB")


if __name__ == "__main__":
    main()
