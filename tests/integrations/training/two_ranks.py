"""What each of two ranks runs for test_ranks.py: several short runs, then the command itself."""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from gradsurgery_integrations.cli import main
from gradsurgery_integrations.training.ranks.roles import LeadingRun, dismiss, follow
from gradsurgery_integrations.training.ranks.team import joined_team
from gradsurgery_integrations.training.recipes import RECIPES
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import Budget, Settings
from tests.integrations.training.tiny_scene import load

DEFAULT = replace(RECIPES["default"], views_per_step=2)
STATEFUL = {"rule": "gradnorm", "rule_options": ("alpha=1.5",), "pairing": "active"}
BUDGET = Budget(renders=41, max_gaussians=600)  # the last step leaves a rank without a view
CASES = {
    "default": Settings(DEFAULT, BUDGET),
    "three views, by their losses": Settings(
        replace(DEFAULT, views_per_step=3, **STATEFUL), replace(BUDGET, backbone="pixel")
    ),
    "scaffold": Settings(DEFAULT, replace(BUDGET, backbone="scaffold")),
    "resumed, then drifting": Settings(DEFAULT, BUDGET, seed=1),
}
FLAGS = ["--recipe", "vanilla", "--renders", "20", "--max-gaussians", "600", "--device", "cpu"]


def trained(case, capture, new_run=Run):
    run = new_run(capture, CASES[case])
    if "resumed" in case:
        begun = Run(capture, CASES[case])
        begun.trainer.train_until(10)
        run.load_state_dict(begun.state_dict())

    def on_step(renders):
        if "drifting" in case and renders == 20:
            run.trainer.parameters()[0].data += 1e-3
            torch.rand(1)

    run.finish(on_step)
    state = run.trainer.state_dict()
    return {part: state[part] for part in ("backbone", "exposure", "randomness")}


if __name__ == "__main__":
    folder, team, results = Path(sys.argv[1]), joined_team(), {}
    for case in CASES:
        if team.rank == 0:
            results[case] = trained(case, load(folder / "scene"), lambda *a: LeadingRun(*a, team))
            dismiss(team)
            torch.save(results, folder / "results.pt")
        else:
            follow(team)
    sys.exit(main(["train", str(folder / "scene"), "--out", str(folder / "out"), *FLAGS]))
