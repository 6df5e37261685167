"""The splatting methods that the one training loop can train, by name."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

from gradsurgery_integrations.training.recipes import require

if TYPE_CHECKING:
    from gradsurgery_integrations.training.backbones.protocol import Backbone, Setup

#: Each backbone's class, as a path, so that listing them imports neither torch nor gsplat.
BACKBONES = {
    "vanilla": f"{__name__}.vanilla:Vanilla",
    "pixel": f"{__name__}.pixel:Pixel",
    "scaffold": f"{__name__}.scaffold:Scaffold",
}


def build_backbone(name: str, setup: Setup) -> Backbone:
    require("backbone", name, name in BACKBONES, "one of " + ", ".join(BACKBONES))
    backbone: Backbone = pkgutil.resolve_name(BACKBONES[name])(setup)
    return backbone
