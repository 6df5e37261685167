"""The regimes of a loaded scene: from a method, name patterns or a labels file, and as a plot."""

from gradsurgery_integrations.scene_regimes.grouping import split_scene

__all__ = ["split_scene"]
