"""The regimes of a loaded scene, from a `--grouping` string."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gradsurgery_integrations.cameras import METHODS, Regimes, split_cameras
from gradsurgery_integrations.cameras.geometry.arrays import nearest
from gradsurgery_integrations.scene_regimes.labels_file import read_labels

if TYPE_CHECKING:
    from gradsurgery_integrations.scenes import Scene


def split_scene(scene: "Scene", grouping: str = "auto") -> Regimes:
    """Group all of `scene.views`, as the commands' `--grouping` does.

    `grouping` is a method of `split_cameras` (`auto`, `median`, `kmeans:3` for three groups), name
    patterns such as `near=*street*,far=*aerial*`, or the path of a labels file.

    A labels file is UTF-8 CSV with the columns `name` and `label`. Names may leave out folders and
    extension where that is unambiguous. Every training image needs a row; a test view without one
    takes the label of the nearest labelled camera. Other rows are ignored.
    """
    names = [view.name for view in scene.views]
    options = _options(grouping, scene, names)
    return split_cameras(
        scene.poses, depths=scene.depths, points=scene.points, names=names, **options
    )


def _options(grouping: str, scene: "Scene", names: list[str]) -> dict[str, Any]:
    method, colon, count = grouping.strip().lower().partition(":")
    if method in METHODS and (count.isdecimal() or not colon):
        return {"method": method, "groups": int(count) if colon else None}
    if grouping.lower().endswith((".csv", ".tsv")) or os.path.isfile(grouping):
        return {"labels": _labels(Path(grouping).expanduser(), scene, names)}
    if "=" in grouping:
        return {"patterns": _patterns(grouping)}
    raise ValueError(
        f"unknown grouping {grouping!r}; give one of {', '.join(METHODS)}, a labels CSV file, "
        "or name patterns such as 'near=*street*,far=*aerial*'"
    )


def _labels(path: Path, scene: "Scene", names: list[str]) -> list[str | int]:
    """A test view that the file leaves out takes the label of the nearest camera in it."""
    table = read_labels(path, names, optional=set(scene.test_indices))
    known, source = np.array(list(table)), np.arange(len(names))
    unknown = np.setdiff1d(source, known)
    if len(unknown):
        positions = scene.poses[:, :3, 3] - scene.poses[0, :3, 3]
        source[unknown] = known[nearest(positions[unknown], positions[known])]
    return [table[i] for i in source.tolist()]


def _patterns(grouping: str) -> dict[str, list[str]]:
    patterns: dict[str, list[str]] = {}
    # Bytes that the locale could not decode arrive as surrogates, which no plot can draw.
    for item in grouping.encode(errors="surrogateescape").decode(errors="replace").split(","):
        regime, _, pattern = (part.strip() for part in item.partition("="))
        if not regime or not pattern:
            raise ValueError(f"expected REGIME=PATTERN in the grouping, found {item!r}")
        patterns.setdefault(regime, []).append(pattern)
    return patterns
