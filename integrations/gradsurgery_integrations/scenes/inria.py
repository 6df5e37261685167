"""The `cameras.json` that Inria's 3DGS and its descendants write beside a trained model."""

from pathlib import Path
from typing import Any

import numpy as np

from gradsurgery_integrations.scenes.raw.capture import (
    RawCapture,
    Shot,
    clean_name,
    entry_error,
    number,
    numbers,
)
from gradsurgery_integrations.scenes.raw.lens import Lens
from gradsurgery_integrations.scenes.raw.ply import find_cloud


def read_inria(path: Path, cameras: list[Any]) -> RawCapture:
    if not cameras:
        raise ValueError(f"{path}: the list of cameras is empty")
    folder, shots = path.parent, []
    for index, camera in enumerate(cameras):
        try:
            shots.append(_shot(camera, path, folder))
        except (KeyError, ValueError) as error:
            raise entry_error(path, f"camera {index}", error) from None
    return RawCapture(shots, find_cloud(folder))


def _shot(camera: Any, path: Path, folder: Path) -> Shot:
    if not isinstance(camera, dict):
        raise ValueError(f"expected an object, found {camera!r:.80}")
    name = clean_name(camera["img_name"])
    pose = np.empty((3, 4))
    pose[:, :3], pose[:, 3] = numbers(camera, "rotation", (3, 3)), numbers(camera, "position", (3,))
    width, height, fx, fy = (number(camera, key) for key in ("width", "height", "fx", "fy"))
    lens = Lens(width, height, fx, fy, width / 2, height / 2)
    return Shot(name, pose, lens, path, folder, f"images/{name}")
