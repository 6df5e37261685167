"""Whole training steps on K losses, over a step on their sum, beside TorchJD. Adam, UPGrad."""

import argparse
import ctypes
import statistics
import time
import warnings

import torch
from torchjd.aggregation import UPGrad
from torchjd.autojac import jac, jac_to_grad, mtl_backward

from gradsurgery import ReconciledOptimizer
from tests.benchmarks.memory import peak_of
from tests.benchmarks.task_models import MODELS

REFRESH_EVERY = 20


def ours(at_features=False, **options):
    def prepare(model, adam):
        optimizer = ReconciledOptimizer(adam, **options)
        return lambda losses, z: optimizer.backward(losses, features=z if at_features else None)

    return prepare


def torchjd_on_parameters(chunk):
    def prepare(model, adam):
        shared, heads = list(model.trunk.parameters()), [list(h.parameters()) for h in model.heads]
        aggregator = UPGrad()

        def backward(losses, features):
            own = heads or [[] for _ in losses]
            options = {"parallel_chunk_size": chunk, "retain_graph": not heads}
            mtl_backward(losses, features, tasks_params=own, shared_params=shared, **options)
            jac_to_grad(shared, aggregator, optimize_gramian_computation=True)

        return backward

    return prepare


def torchjd_at_features(chunk):
    """What `features=` does, composed from TorchJD's calls."""

    def prepare(model, adam):
        aggregator = UPGrad()

        def backward(losses, features):
            if chunk is None:
                (rows,) = jac(losses, [features], retain_graph=True)
            else:
                pulls = [torch.autograd.grad(each, features, retain_graph=True) for each in losses]
                rows = torch.stack([pull for (pull,) in pulls])
            result = aggregator(rows.flatten(1)).view_as(features)
            features.register_hook(lambda _: result)
            sum(losses).backward()

        return backward

    return prepare


#: The quickest of each column's contenders counts.
COLUMNS = {
    "summed": [lambda model, adam: lambda losses, _: sum(losses).backward()],
    "sum": [ours(rule="sum")],
    "random": [ours(rule="random")],
    "famo": [ours(rule="famo")],
    "features": [ours(rule="upgrad", at_features=True)],
    "TorchJD at features": [torchjd_at_features(None), torchjd_at_features(1)],
    "refresh": [ours(rule="upgrad", refresh_every=REFRESH_EVERY)],
    "every step": [ours(rule="upgrad")],
    "TorchJD": [torchjd_on_parameters(None), torchjd_on_parameters(1)],
}


def stepper(model, prepare):
    # Contenders share the model, which a rate of zero leaves the same for all.
    adam = torch.optim.Adam(model.parameters(), lr=0.0)
    backward = prepare(model, adam)

    def step():
        start = time.perf_counter()
        backward(*model())
        adam.step()
        adam.zero_grad()
        return time.perf_counter() - start

    return step


def time_ratios(model, columns, cycles):
    """Contenders take turns step by step, and the slow ones go only when `refresh` refreshes."""
    steps = {name: [stepper(model, each) for each in COLUMNS[name]] for name in columns}
    for step in (each for name in columns if name != "refresh" for each in steps[name]):
        step()
    ratios = {name: [[] for _ in own] for name, own in steps.items()}
    for number in range(cycles * REFRESH_EVERY):
        summed = min(steps["summed"][0]() for _ in range(1 + (number % REFRESH_EVERY == 0)))
        for name in columns[1:]:
            if number % REFRESH_EVERY == 0 or name not in ("every step", "TorchJD"):
                for step, own in zip(steps[name], ratios[name], strict=True):
                    own.append(step() / summed)
    found = {name: min(map(statistics.median, ratios[name])) for name in columns[1:]}
    if "refresh" in found:
        refreshing = statistics.median(ratios["refresh"][0][::REFRESH_EVERY])
        found["refresh"] += (refreshing - found["refresh"]) / REFRESH_EVERY
    return found


def memory_ratios(model, columns):
    # Has glibc return every large block at once, so that resident memory is memory in use.
    ctypes.CDLL(None).mallopt(-3, 2**16)

    def peak(prepare):
        step = stepper(model, prepare)
        step()
        return peak_of(step)

    peaks = {name: min(map(peak, COLUMNS[name])) for name in columns}
    return {name: peaks[name] / peaks["summed"] for name in columns[1:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tasks", nargs="+", type=int, default=[2, 3, 10, 40])
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS)[1:])
    parser.add_argument("--cycles", type=int, default=2, help="of 20 steps for each contender")
    parser.add_argument("--memory", action="store_true", help="peak memory instead of time")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("\n| model | K | " + " | ".join(options.columns) + " |")
    for name in options.models:
        for tasks in options.tasks:
            torch.manual_seed(0)
            model, columns = MODELS[name](tasks), ["summed", *options.columns]
            if options.memory:
                found = memory_ratios(model, columns)
            else:
                found = time_ratios(model, columns, options.cycles)
            cells = " | ".join(f"{ratio:.2f}" for ratio in found.values())
            print(f"| {name} | {tasks} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
