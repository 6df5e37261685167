"""Everything that decides a run's result."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import tyro

from gradsurgery_integrations.training.backbones import BACKBONES
from gradsurgery_integrations.training.recipes import RECIPES, Recipe, require

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_CAPS = {"cpu": 30_000, "cuda": 3_000_000}
FIRST_SCENE_RULES, SCENE_RULES = 1, 2


@dataclass(frozen=True)
class DataOptions:
    """How the scene is read and scored."""

    downscale: float | None = None
    """Shrink the photos by this factor, such as 2 or 1.5. None shrinks those wider than 1,600
    pixels to that, and 1 keeps every photo's size."""
    validation: bool = False
    """For tuning: hold out every 8th training view and score on those, not on the test views."""
    train_on_all: tyro.conf.FlagCreatePairsOff[bool] = False
    """Train on every photo and hold none out. There are then no scores."""
    score_grouping: str = "auto"
    """The regimes that metrics are reported by, whatever the recipe's grouping."""
    background: Literal["black", "white"] = "black"
    """What shows where neither the splats nor an RGBA photo cover a pixel."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes a GPU if there is one."""
    cache_gb: float = 4.0
    """Most memory to spend on keeping photos on the device."""
    scene_rules: tyro.conf.Suppress[int] = SCENE_RULES
    """Which release's choice of model, photo size, extent and near plane applies."""

    def check(self) -> None:
        factor = self.downscale
        require("downscale", factor, factor is None or 1 <= factor < math.inf, "at least 1")
        require("cache_gb", self.cache_gb, self.cache_gb >= 0, "at least 0")
        if self.train_on_all and self.validation:
            raise ValueError("train_on_all and validation contradict each other: pass one of them")

    def as_started(self, saved: Mapping[str, Any]) -> "DataOptions":
        """These options, reading the scene as the run with the `saved` settings read it."""
        return replace(self, scene_rules=saved.get("scene_rules", FIRST_SCENE_RULES))


@dataclass(frozen=True)
class Budget:
    """The model and what it may spend."""

    backbone: str = "vanilla"
    """The splatting method that is trained."""
    renders: int = 30_000
    """Training views to render in all. Schedules scale with it."""
    max_gaussians: int | None = None
    """Cap on the number of Gaussians. None is 30,000 on a CPU and 3,000,000 on a GPU."""

    def cap(self, device_type: str) -> int:
        return DEFAULT_CAPS[device_type] if self.max_gaussians is None else self.max_gaussians


@dataclass(frozen=True, eq=False)
class Start:
    """Trained Gaussians for a run to start from."""

    name: str
    fingerprint: str
    splats: "Mapping[str, Tensor]"  # as `Backbone.export` gives them
    same_scene: bool = False  # whether they were trained on this run's cameras and points


@dataclass(frozen=True)
class Settings:
    """One run on a loaded capture."""

    recipe: Recipe = RECIPES["default"]
    budget: Budget = Budget()
    seed: int = 0
    start: Start | None = None

    def check(self) -> None:
        from gradsurgery import make_rule  # which imports torch, too slow for --help

        self.recipe.check()
        make_rule(self.recipe.rule, **self.recipe.rule_arguments())
        backbone = self.budget.backbone
        require("backbone", backbone, backbone in BACKBONES, "one of " + ", ".join(BACKBONES))
        renders, cap = self.budget.renders, self.budget.max_gaussians
        require("renders", renders, renders >= 1, "at least 1")
        require("max_gaussians", cap, cap is None or cap >= 16, "at least 16")
        require("seed", self.seed, 0 <= self.seed < 2**32, "from 0 to 2**32 - 1")

    def flat(self, device_type: str) -> dict[str, Any]:
        """The settings by flag name, in JSON's types."""
        return {
            **asdict(self.recipe),
            "views_per_step": self.recipe.views,
            "pairing": self.recipe.drawing,
            "ratio": [float(weight) for weight in self.recipe.ratio],
            "rule_options": sorted(self.recipe.rule_options),
            **asdict(self.budget),
            "max_gaussians": self.budget.cap(device_type),
            "seed": self.seed,
            **({} if self.start is None else {"start_from": self.start.fingerprint}),
        }


def differences(saved: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """Name each setting that differs. Empty when none does."""
    return "; ".join(
        f"{name} was {saved.get(name)!r}, now {given.get(name)!r}"
        for name in {**saved, **given}
        if saved.get(name) != given.get(name)
    )
