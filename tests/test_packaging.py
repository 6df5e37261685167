"""The wheel, installed away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXTRA = (
    "gsplat",
    "matplotlib",
    "numba",
    "PIL",
    "pycolmap",
    "rich",
    "scipy",
    "trimesh",
    "triton",
    "tyro",
)
WITHOUT_EXTRA = f"import sys; sys.modules.update(dict.fromkeys({EXTRA}))\n"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "results")
    shutil.copytree(ROOT, folder / "source", ignore=leftovers)
    options = ["-q", "--no-deps", "--no-compile", "--target", folder / "site"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, folder / "source"], check=True
    )
    return folder / "site"


def run(site, code):
    environment = {**os.environ, "PYTHONPATH": str(site)}
    command = [sys.executable, "-c", WITHOUT_EXTRA + code]
    return subprocess.run(command, env=environment, cwd=site.parent, capture_output=True, text=True)


def test_the_wheel_holds_every_source_file_and_no_other_package(site):
    packages = {"gradsurgery": ROOT, "gradsurgery_integrations": ROOT / "integrations"}
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {
        *packages,
        "bin",
    }
    for package, parent in packages.items():
        files = [
            path for path in (parent / package).rglob("*.*") if "__pycache__" not in path.parts
        ]
        assert [path for path in files if not (site / path.relative_to(parent)).exists()] == []


def test_without_the_extra_the_library_and_sampler_work_and_the_command_says_what_to_install(site):
    result = run(
        site,
        f"""
import torch, gradsurgery
from gradsurgery_integrations.cameras import AltitudeBalancedSampler
from gradsurgery_integrations.cli import main

assert gradsurgery.__file__.startswith({str(site)!r})
print(gradsurgery.reconcile(torch.tensor([[1.0, 0], [-1, 1]])).tolist())
print(next(AltitudeBalancedSampler(labels=[0, 1])))
sys.exit(main(["demo"]))
""",
    )
    assert result.stdout.splitlines() == ["[0.5, 1.5]", "{'near': 0, 'far': 1}"], result.stderr
    assert result.returncode == 1
    assert 'pip install ".[splat]"' in result.stderr
