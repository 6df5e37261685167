"""Every benchmark, one after another: `python -m tests.benchmarks [--quick]`."""

import argparse
import statistics
import subprocess
import sys

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUICK = [
    "reconciling --workloads 1M --scopes default row",
    "reconciling --workloads 30K network mlp --groups 2 8",
    "reconciling --workloads 1M --interface diagnose --rules symmetric",
    "reconciling --workloads 1M --interface reconcile --rules symmetric",
    "reconciling --workloads 1M --sparse --rules symmetric --scopes default row",
    "reconciling --workloads 1M 30K network --rules symmetric --torch-only",
    "memory",
    "multi_task --tasks 3 10 --cycles 1",
    "gsplat_step" if DEVICE == "cuda" else "training_step",
]
FULL = [
    *QUICK,
    "reconciling --workloads mlp 30K --groups 2 3 8 32 --rules all --scopes global tensor row",
    "reconciling --workloads network 1M --groups 2 3 8 32 --rules all",
    "reconciling --workloads 1M 10M --groups 2 3 8 32",
    "reconciling --workloads 1M --groups 2 3 --rules all --scopes global tensor row --no-peer",
    "multi_task",
    "multi_task --memory --columns features TorchJD",
    "cameras speed",
    "scenes",
]
IMPORT = "import time, torch; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"


def import_times():
    for module in ("gradsurgery", "gradsurgery_integrations.cameras"):
        command = [sys.executable, "-c", IMPORT.format(module)]
        seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(3))
        print(f"import {module}, after torch: {seconds * 1000:.0f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the headline figures")
    for line in QUICK if parser.parse_args().quick else FULL:
        module, *arguments = line.split()
        print(f"\n$ python -m tests.benchmarks.{line}", flush=True)
        subprocess.run([sys.executable, "-m", f"tests.benchmarks.{module}", *arguments], check=True)
    import_times()


if __name__ == "__main__":
    main()
