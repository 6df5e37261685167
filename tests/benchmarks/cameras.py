"""Accuracy and speed of camera grouping. From the repository root:

python -m tests.benchmarks.cameras accuracy [--suite NAME] [--seeds 20]
python -m tests.benchmarks.cameras speed
"""

import argparse
import timeit

import numpy as np

from gradsurgery_integrations.cameras import PAIRINGS, AltitudeBalancedSampler, split_cameras
from tests.integrations.cameras.captures import HYBRID, SINGLE, block
from tests.integrations.cameras.layouts import agrees, generate
from tests.integrations.cameras.unseen_captures import UNSEEN_HYBRID, UNSEEN_SINGLE

FIRST_SEED = 1000  # lower seeds were used in development
SUITES = {
    "hybrid": HYBRID,
    "single": SINGLE,
    "unseen_hybrid": UNSEEN_HYBRID,
    "unseen_single": UNSEEN_SINGLE,
}


def verdicts(make, seed):
    truth, poses, depths = generate(make, seed)
    inputs = [(cameras, known) for cameras in (poses, poses[:, :3, 3]) for known in (depths, None)]
    found = [split_cameras(cameras, depths=known) for cameras, known in inputs]
    return [agrees(regimes.labels, truth) for regimes in (*found, split_cameras(poses, "median"))]


def accuracy(suites, seeds):
    print("| Kind | Poses, depths | Poses | Positions, depths | Positions | median |")
    for suite in suites:
        rates = []
        for kind, make in SUITES[suite].items():
            rates.append(np.mean([verdicts(make, FIRST_SEED + i) for i in range(seeds)], axis=0))
            print(f"| {kind} |", " | ".join(f"{rate:.0%}" for rate in rates[-1]), "|", flush=True)
        print(f"| ALL {suite} |", " | ".join(f"{rate:.1%}" for rate in np.mean(rates, axis=0)), "|")


def speed():
    def seconds(call, *arguments, repeats=1, **options):
        times = timeit.repeat(lambda: call(*arguments, **options), number=repeats, repeat=3)
        return np.median(times) / repeats

    rng = np.random.default_rng(FIRST_SEED)
    points = rng.uniform([-300, -300, 0], [300, 300, 10], (1_000_000, 3))
    for count in (300, 100_000):
        cameras = block(rng, 2 * count // 3, count - 2 * count // 3)
        poses = cameras.poses
        inputs = {"poses": {}, "depths": {"depths": cameras.depths}, "points": {"points": points}}
        for name, known in inputs.items():
            print(f"auto, {count} cameras, {name}: {seconds(split_cameras, poses, **known):.2f} s")
    for pairing in PAIRINGS:
        sampler = AltitudeBalancedSampler(labels=cameras.labels, pairing=pairing)
        print(f"{pairing} step: {1e6 * seconds(next, sampler, repeats=50_000):.1f} µs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("measure", choices=["accuracy", "speed"])
    parser.add_argument("--suite", choices=SUITES)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    if options.measure == "speed":
        speed()
    else:
        accuracy([options.suite] if options.suite else SUITES, options.seeds)
