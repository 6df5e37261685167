"""The regimes of a loaded scene, from a `--grouping` string."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .cameras import METHODS, Regimes, split_cameras
from .cameras.labels_file import read_labels

if TYPE_CHECKING:
    from .scenes import Scene


def split_scene(scene: "Scene", grouping: str = "auto") -> Regimes:
    """Group all of `scene.views`.

    `grouping` is a method (`auto`, `median`, `kmeans:3` for three groups), the path of a labels
    file, or name patterns such as `near=*street*,far=*aerial*`.
    """
    names = [view.name for view in scene.views]
    options = _options(grouping, names)
    return split_cameras(
        scene.poses, depths=scene.depths, points=scene.points, names=names, **options
    )


def _options(grouping: str, names: list[str]) -> dict[str, Any]:
    method, colon, count = grouping.strip().lower().partition(":")
    if method in METHODS and (count.isdecimal() or not colon):
        return {"method": method, "groups": int(count) if colon else None}
    if grouping.lower().endswith((".csv", ".tsv")) or os.path.isfile(grouping):
        return {"labels": read_labels(Path(grouping).expanduser(), names)}
    if "=" in grouping:
        return {"patterns": _patterns(grouping)}
    raise ValueError(
        f"unknown grouping {grouping!r}; give one of {', '.join(METHODS)}, a labels CSV file, "
        "or name patterns such as 'near=*street*,far=*aerial*'"
    )


def _patterns(grouping: str) -> dict[str, list[str]]:
    patterns: dict[str, list[str]] = {}
    for item in grouping.split(","):
        regime, _, pattern = (part.strip() for part in item.partition("="))
        if not regime or not pattern:
            raise ValueError(f"expected REGIME=PATTERN in the grouping, found {item!r}")
        patterns.setdefault(regime, []).append(pattern)
    return patterns
