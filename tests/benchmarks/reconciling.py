"""Times reconciling, given the gradients, beside a plain add and TorchJD's fastest path."""

import argparse
import functools
import importlib.util
import os
import statistics
import time
import warnings

import psutil
import torch

from gradsurgery import ReconciledOptimizer, available_rules, make_rule, reconcile
from tests.benchmarks.workloads import WORKLOADS, jacobians, size_in_bytes

HEADLINE = ["symmetric", "pcgrad", "mgda", "cagrad"]
# TorchJD has no symmetric projection; for two groups it is PCGrad.
PEER_RULE = {"symmetric": "pcgrad"}


class Bench:
    """One workload. As after backward(), each contender gets new gradients that nothing else holds,
    and pays for freeing all but its result."""

    def __init__(self, workload, groups, device, sparse, seconds):
        self.device, self.sparse, self.seconds = device, sparse, seconds
        self.stacks = jacobians(workload, groups, device)
        self.parameters = [stack[0].clone().requires_grad_() for stack in self.stacks]
        self.sources = [[stack[group] for stack in self.stacks] for group in range(groups)]
        if sparse:
            for group, tensors in enumerate(self.sources):
                seen = torch.rand(len(tensors[0]), generator=torch.manual_seed(group)) < 0.1
                rows = seen.nonzero().T.to(device)
                tensors[:] = [
                    torch.sparse_coo_tensor(rows, each[rows[0]], each.shape).coalesce()
                    for each in tensors
                ]
        self.groups, self.jacobians = [[] for _ in self.sources], []

    def refresh(self, stacked=False):
        for parameter in self.parameters:
            parameter.grad = None
        self.groups = [[] for _ in self.sources]
        if stacked:
            self.jacobians = [stack.clone() for stack in self.stacks]
        else:
            self.groups = [[source.clone() for source in sources] for sources in self.sources]

    def plain_add(self):
        totals, *others = self.groups
        for tensors in others:
            for total in totals:
                total.add_(tensors.pop(0))
        if self.sparse:  # As SparseAdam must before it can use them.
            totals[:] = [total.coalesce() for total in totals]

    def functional(self, rule, scope):
        self.groups = [reconcile(self.groups, rule, scope)]

    def grouped(self, rule, scope, diagnose):
        optimizer = ReconciledOptimizer(torch.optim.SGD(self.parameters, lr=0), rule, scope)

        def run():
            for _, tensors in optimizer.grouped(self.groups, diagnose=diagnose):
                for parameter in self.parameters:
                    parameter.grad = tensors.pop(0)
            if diagnose:
                optimizer.diagnostics()

        return run

    def torchjd(self, rule):
        if self.sparse or importlib.util.find_spec("torchjd") is None:
            return None
        from torchjd.aggregation import GramianWeightedAggregator
        from torchjd.autojac import jac_to_grad

        from tests.benchmarks.peers import torchjd_aggregator

        try:
            peer = torchjd_aggregator(PEER_RULE.get(rule, rule), len(self.groups), self.device)
        except ImportError:
            return None
        fastest = isinstance(peer, GramianWeightedAggregator)
        options = {"optimize_gramian_computation": True} if fastest else {}

        def run():
            for parameter in self.parameters:
                parameter.jac = self.jacobians.pop(0)
            jac_to_grad(self.parameters, peer, **options)

        run.stacked = True
        return peer and run

    def milliseconds(self, runs, queued=False):
        """Each one's median. They take turns, so that a busy moment slows them all.

        `queued` hides a GPU's launches behind earlier work, as training does.
        """
        times, began = [[] for _ in runs], time.perf_counter()
        while len(times[0]) < 12 or time.perf_counter() < began + self.seconds:
            for run, own in zip(runs, times, strict=True):
                # The first run meets the heap as another contender left it, and is not counted.
                own += [self._once(run, queued) for _ in range(4)][1:]
        return [statistics.median(own) for own in times]

    def _once(self, run, queued):
        self.refresh(hasattr(run, "stacked"))
        return _on_device(run) if queued else _on_the_clock(run, self.device)


def _on_the_clock(run, device):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    run()
    wait()
    return (time.perf_counter() - start) * 1000


def _on_device(run):
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(4_000_000)  # About 2 ms, a short backward pass.
    start.record()
    run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop)


def fits(workload, groups, device, rules):
    free = torch.cuda.mem_get_info()[0] if device == "cuda" else psutil.virtual_memory().available
    # Outside its Gram-matrix path, TorchJD makes up to three more copies of the Jacobian.
    copies = 2 if set(rules) <= set(HEADLINE) else 5
    return size_in_bytes(workload) * (copies * groups + 4) < free


def report(bench, label, options):
    clocks = [False, True] if bench.device == "cuda" else [False]
    for rule in available_rules() if options.rules == ["all"] else options.rules:
        peer = None if options.no_peer else bench.torchjd(rule)
        for scope in options.scopes:
            if scope != "default" and scope not in make_rule(rule).scopes:
                continue
            chosen = None if scope == "default" else scope
            if options.interface == "reconcile":
                run = functools.partial(bench.functional, rule, chosen)
            else:
                run = bench.grouped(rule, chosen, options.interface == "diagnose")
            cells = [label, rule, scope]
            for queued in clocks:
                runs = [run, bench.plain_add, *[peer] * bool(peer)]
                ours, add, *theirs = bench.milliseconds(runs, queued)
                cells += [
                    f"{ours:.3f}",
                    f"{ours / add:.2f}",
                    f"{theirs[0] / ours:.1f}" if theirs else "-",
                ]
            print("| " + " | ".join(cells) + " |", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["1M"])
    parser.add_argument("--groups", nargs="+", type=int, default=[2])
    parser.add_argument("--rules", nargs="+", default=HEADLINE, help="names, or 'all'")
    parser.add_argument("--scopes", nargs="+", default=["default"])
    parser.add_argument(
        "--interface", choices=["grouped", "diagnose", "reconcile"], default="grouped"
    )
    parser.add_argument("--sparse", action="store_true", help="each group sees a tenth of the rows")
    parser.add_argument("--torch-only", action="store_true", help="without numba or Triton")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--seconds", type=float, default=0.5, help="spent on each figure")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    os.environ["GRADSURGERY_KERNELS"] = "torch" if options.torch_only else "fused"
    columns = " ms | x plain add | x faster than TorchJD |"
    print("\n| case | rule | scope |" + columns + f" queued:{columns}" * (options.device == "cuda"))
    for workload in options.workloads:
        for groups in options.groups:
            label = f"{workload}{' sparse' * options.sparse}, K={groups}, {options.interface}"
            if options.device == "cuda":
                torch.cuda.empty_cache()
            if fits(workload, groups, options.device, options.rules):
                report(
                    Bench(workload, groups, options.device, options.sparse, options.seconds),
                    label,
                    options,
                )
            else:
                print(f"| {label} | does not fit in memory |")


if __name__ == "__main__":
    main()
