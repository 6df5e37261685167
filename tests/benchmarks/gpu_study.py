"""The recipes at full size, beside gsplat's own trainer: python -m tests.benchmarks.gpu_study

The most important runs come first, and each is saved as it ends. Run it again to go on.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from gradsurgery_integrations.city import write_city
from gradsurgery_integrations.cli.terminal import print_table
from gradsurgery_integrations.runs.comparison.study import compare
from gradsurgery_integrations.runs.comparison.variants import parse_variant
from gradsurgery_integrations.runs.storage import write_json
from gradsurgery_integrations.training.capture import Capture, choose_device
from gradsurgery_integrations.training.settings import Budget, DataOptions

GSPLAT = "simple_trainer"
TIERS = (  # each is run on every scene before the next begins
    ("default", "vanilla", "default:budget=0.2", GSPLAT),
    ("default:budget=0.1", "default:budget=0.4"),
    ("crossgrad",),
    ("crossgrad:budget=2",),  # as many steps as vanilla
)


class OutOfTime(BaseException):
    pass


class Study:
    def __init__(self, options):
        self.options, self.out = options, options.out.resolve()
        self.deadline = time.monotonic() + 60 * options.minutes
        self.scenes = {"real": options.scene.resolve()} if options.scene else {}
        self.scenes["city"] = self.out / "city"
        self.device, self.failed = choose_device(options.device), []
        is_gpu = self.device.type == "cuda"
        setup = {
            "device": torch.cuda.get_device_name(self.device) if is_gpu else "cpu",
            "renders": options.renders,
            "city_width": options.city_width,
            **({"real": options.scene.resolve().name} if options.scene else {}),
        }
        path = self.out / "study.json"
        self.saved = json.loads(path.read_text()) if path.exists() else {"setup": {}, "runs": {}}
        if any(setup.get(key, value) != value for key, value in self.saved["setup"].items()):
            sys.exit(f"{path} is of another setup, {self.saved['setup']}: choose another --out")
        self.saved["setup"] |= setup

    def save(self):
        write_json(self.out / "study.json", self.saved)

    def results(self, scene):
        return self.saved["runs"].setdefault(scene, {})

    def jobs(self):
        """What is left to do. gsplat's trainer has no seed to vary."""
        return [
            (scene, variant, seeds)
            for seeds in range(1, self.options.seeds + 1)
            for tier in TIERS
            for scene in self.scenes
            for variant in tier
            if variant != GSPLAT or (self.options.gsplat and seeds == 1)
            if self.results(scene).get(variant, {}).get("seeds", 0) < seeds
        ]

    def run(self):
        if self.options.check and not self.saved.get("checked"):
            if status := call(shlex.split(self.options.check)):
                sys.exit(f"`{self.options.check}` failed with status {status}")
            self.saved["checked"] = True
            self.save()
        for scene, variant, seeds in self.jobs():
            name = f"{scene}, {variant}, seed {seeds - 1}"
            is_due = self.results(scene).get(variant, {}).get("seeds", 0) == seeds - 1
            if not is_due or self.estimate(scene, variant) > self.deadline - time.monotonic():
                continue  # a shorter one may still fit
            print(f"{name} ...", flush=True)
            try:
                train = self.train_gsplat if variant == GSPLAT else self.train
                self.results(scene)[variant] = train(scene, variant, seeds) | {"seeds": seeds}
            except Exception:  # the time on the GPU is still good for the other runs
                traceback.print_exc()
                self.failed.append(name)
            self.save()

    def settings(self, variant):
        budget = Budget(renders=self.options.renders)
        return parse_variant("vanilla" if variant == GSPLAT else variant, budget)

    def estimate(self, scene, variant):
        """Seconds at the quickest pace of this recipe so far, or else of any on the scene."""
        paces = {name: run["seconds"] / run["renders"] for name, run in self.results(scene).items()}
        recipe = variant.partition(":")[0]
        own = [pace for name, pace in paces.items() if name.partition(":")[0] == recipe]
        return min(own or paces.values(), default=0) * self.settings(variant).budget.renders

    def folder(self, scene):
        folder, width = self.scenes[scene], self.options.city_width
        if scene == "city" and not (folder / "sparse").exists():
            write_city(folder, width=width, height=width * 7 // 10, texture=True)
        return folder

    def train(self, scene, variant, seeds):
        capture = capture_of(self.folder(scene), str(self.device), self.out / f"sfm-{scene}")
        settings = self.settings(variant)
        comparison, _ = compare(
            capture, {variant: settings}, self.out / f"compare-{scene}", seeds=seeds
        )
        (result,) = comparison["variants"]
        return {
            "renders": settings.budget.renders,
            "seconds": result["seconds"],
            "gaussians": result["gaussians"],
            "psnr": result["psnr"]["all_views"]["mean"],
            "regimes": {name: score["mean"] for name, score in result["psnr"]["groups"].items()},
        }

    def train_gsplat(self, scene, variant, seeds):
        """Version 1.5.3's flags and files. It holds out every 8th view by name, as we do."""
        python, steps = self.options.gsplat_python, self.options.renders
        out = self.out / f"{GSPLAT}-{scene}"
        flags = {"data_dir": self.folder(scene), "data_factor": 1, "result_dir": out}
        flags |= {"max_steps": steps, "eval_steps": steps, "save_steps": steps}
        train = [python, f"{GSPLAT}.py", "default", "--disable_viewer", "--disable_video"]
        train += [str(part) for name, value in flags.items() for part in (f"--{name}", value)]
        # It spreads over every GPU that it sees, and would count gsplat's compilation as training.
        index, visible = self.device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu = {"CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}
        torch.cuda.empty_cache()
        build = [python, "-c", "import gsplat.cuda._backend"]
        for command in [build, train] if self.device.type == "cuda" else [train]:
            if status := call(command, cwd=self.options.gsplat / "examples", env=os.environ | gpu):
                raise subprocess.CalledProcessError(status, command)
        trained, scored = (
            json.loads((out / "stats" / name.format(steps - 1)).read_text())
            for name in ("train_step{:04d}_rank0.json", "val_step{:04d}.json")
        )
        return {
            "renders": steps,
            "seconds": trained["ellipse_time"],
            "gaussians": scored["num_GS"],
            "psnr": scored["psnr"],
            "regimes": {},
        }

    def report(self):
        for scene, runs in self.saved["runs"].items():
            if not runs:
                continue
            rows = [[scene, "Seeds", "Renders", "Seconds", "Gaussians", "PSNR", "By regime"]]
            for variant, run in sorted(runs.items()):
                counts = [
                    f"{run[key]:,.0f}" for key in ("seeds", "renders", "seconds", "gaussians")
                ]
                regimes = ", ".join(f"{name} {psnr:.2f}" for name, psnr in run["regimes"].items())
                rows.append([variant, *counts, f"{run['psnr']:.2f}", regimes])
            print()
            print_table(rows)
            for rival in ("vanilla", GSPLAT):
                if rival in runs and (verdict := time_to_quality(runs, rival)):
                    print(verdict)
        print(f"\nOn {self.saved['setup']['device']}. Figures: {self.out / 'study.json'}")
        if left := self.jobs():
            print(f"{len(left)} runs are left: run this again to go on.")


def time_to_quality(runs, rival):
    ours = [run for variant, run in runs.items() if variant.startswith("default")]
    enough = [run for run in ours if run["psnr"] >= runs[rival]["psnr"]]
    if not enough:
        return ours and f"No run of default reaches {rival}'s PSNR."
    first = min(enough, key=lambda run: run["seconds"])
    share = first["seconds"] / runs[rival]["seconds"]
    return (
        f"default reaches {rival}'s PSNR at {first['renders']:,} renders: {share:.0%} of its time."
    )


@cache
def capture_of(folder, device, sfm_folder):
    return Capture(folder, DataOptions(downscale=1, device=device), sfm_folder)


def call(command, **options):
    """The command's exit status. If it is broken off, so is everything that it started."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            return process.wait()
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--scene", type=Path, help="a real COLMAP scene, such as Train; it comes before the city")
    add("--gsplat", type=Path, help="a checkout of gsplat 1.5.3, to time its simple_trainer.py")
    add("--gsplat-python", default=sys.executable, help="one with examples/requirements.txt")
    add("--minutes", type=float, default=60, help="when to stop, whatever is left")
    add("--seeds", type=int, default=3, help="every run has its first before any has a second")
    add("--check", help="a command that must pass first, once")
    add("--out", type=Path, default=Path("results/gpu-study"))
    add("--renders", type=int, default=30_000)
    add("--city-width", type=int, default=960)
    add("--device", default="cuda")
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes must be positive")
    if options.scene and not options.scene.is_dir():
        parser.error(f"{options.scene} is no scene folder")
    if options.gsplat and not (options.gsplat / "examples" / f"{GSPLAT}.py").is_file():
        parser.error(f"{options.gsplat} has no examples/{GSPLAT}.py")
    if os.sep in options.gsplat_python:  # it is run from the checkout
        options.gsplat_python = os.path.abspath(options.gsplat_python)
    return options


def main():
    def stop(*_):
        raise OutOfTime

    options = parse_options()
    try:
        study = Study(options)
    except ValueError as error:
        sys.exit(str(error))
    for name in ("scene", "gsplat"):
        if getattr(options, name) is None:
            print(f"No --{name} was given, so its runs are left out.")
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, stop)
    with suppress(OutOfTime, KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 60 * options.minutes)
        study.run()
    signal.alarm(0)
    study.report()
    if study.failed:
        sys.exit("Failed: " + "; ".join(study.failed))


if __name__ == "__main__":
    main()
