"""The `cameras.json` that Inria's 3DGS and its descendants write beside a trained model."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsurgery_integrations.scenes.raw.capture import (
    RawCapture,
    Shot,
    clean_name,
    entry_error,
    number,
    numbers,
    require_object,
)
from gradsurgery_integrations.scenes.raw.file_index import FileIndex
from gradsurgery_integrations.scenes.raw.lens import Lens
from gradsurgery_integrations.scenes.raw.photo_search import place_photos
from gradsurgery_integrations.scenes.raw.ply import find_cloud


def read_inria(path: Path, cameras: list[Any]) -> RawCapture:
    if not cameras:
        raise ValueError(f"{path}: the list of cameras is empty")
    folder, names, shots = path.parent, [], []
    try:
        for camera in cameras:
            names.append(clean_name(require_object(camera)["img_name"]))
    except (KeyError, ValueError) as error:
        raise entry_error(path, f"camera {len(names)}", error) from None
    placement = place_photos(FileIndex(), folder, names, ["images/", ""])
    for index, (camera, name, image) in enumerate(
        zip(cameras, names, placement.paths, strict=True)
    ):
        try:
            shots.append(Shot(name, *_pose_and_lens(camera), path, folder, image))
        except (KeyError, ValueError) as error:
            cause = entry_error(path, f"camera {index} ({name})", error)
            shots.append(Shot.failed(name, folder, image, cause))
    return RawCapture(shots, find_cloud(folder), photo_notes=placement.notes)


def _pose_and_lens(camera: dict[str, Any]) -> tuple[NDArray[np.float64], Lens]:
    pose = np.empty((3, 4))
    pose[:, :3], pose[:, 3] = numbers(camera, "rotation", (3, 3)), numbers(camera, "position", (3,))
    width, height, fx, fy = (number(camera, key) for key in ("width", "height", "fx", "fy"))
    return pose, Lens(width, height, fx, fy, width / 2, height / 2)
