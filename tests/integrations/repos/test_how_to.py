"""The how-to's diff for Inria's trainer, on a small trainer of our own."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.integrations.repos import patched_trainer
from tests.integrations.repos.small_trainers import loss_of

HOW_TO = Path(__file__).parents[3] / "docs" / "3dgs-repos.md"


def test_the_trainer_has_the_lines_of_the_diff_in_their_order():
    section = HOW_TO.read_text(encoding="utf-8").split("## Inria 3DGS\n")[1]
    diff = section.split("```diff\n")[1].split("```")[0]
    lines = [(line[0], line[1:].strip()) for line in diff.splitlines()]
    code = [(sign, text) for sign, text in lines if not text.startswith(("#", "..."))]
    source = Path(patched_trainer.__file__).read_text(encoding="utf-8")
    left = (line.split("  #")[0].strip() for line in source.splitlines())
    assert sum(sign == "+" for sign, _ in code) == 8
    for sign, text in code:
        pattern = ".*".join(map(re.escape, text.split("...")))
        if sign == "-":
            assert text not in source
        else:
            assert any(re.fullmatch(pattern, line) for line in left), text


@pytest.mark.parametrize("sparse_adam", [False, True])
def test_it_trains_both_regimes_through_densification(scene, sparse_adam):
    @torch.no_grad()
    def errors(model):
        losses = [loss_of(model.render(camera), camera) for camera in scene.cameras]
        return torch.stack(losses).view(2, -1).mean(dim=1)

    options = SimpleNamespace(
        iterations=80, densify_until_iter=30, densification_interval=20, sparse_adam=sparse_adam
    )
    model, views = patched_trainer.training(scene, options)
    assert {name: view.label for name, view in views.draw().items()} == {
        "near": "street",
        "far": "aerial",
    }
    assert len(model.get_xyz) > len(scene.points)
    assert (errors(model) < errors(patched_trainer.GaussianModel(scene)) / 3).all()
