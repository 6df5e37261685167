"""`transforms.json` as Blender, instant-ngp, nerfstudio and MatrixCity write it."""

from pathlib import Path
from typing import Any

import numpy as np

from gradsurgery_integrations.scenes.colmap import is_model, read_colmap
from gradsurgery_integrations.scenes.raw.capture import (
    Cloud,
    RawCapture,
    Shot,
    clean_name,
    entry_error,
    number,
    numbers,
    read_json,
)
from gradsurgery_integrations.scenes.raw.image_files import existing, relocate
from gradsurgery_integrations.scenes.raw.ply import find_cloud, read_ply
from gradsurgery_integrations.scenes.transforms_lens import read_lens

_OPENGL_TO_OPENCV = np.array([1.0, -1.0, -1.0, 1.0])  # flips the camera's y and z axes


def read_transforms(path: Path, document: Any) -> RawCapture:
    capture = RawCapture(_shots(path, document), _cloud(path, document))
    _apply_filename_lists(capture, path, document)
    return capture


def read_split_transforms(folder: Path) -> RawCapture:
    """`transforms_train.json`, with the test file beside it or, failing that, the val file."""
    train = folder / "transforms_train.json"
    capture = read_transforms(train, read_json(train))
    for path in (folder / "transforms_test.json", folder / "transforms_val.json"):
        if path.is_file():
            document = read_json(path)
            if isinstance(document, dict) and document.get("frames") == []:
                continue
            for shot in _shots(path, document):
                shot.is_test = True
                capture.shots.append(shot)
            capture.split = f"the frames of {path.name}"
            break
    return capture


def _shots(path: Path, document: Any) -> list[Shot]:
    frames = document.get("frames") if isinstance(document, dict) else None
    if not isinstance(frames, list) or not frames:
        raise ValueError(f"{path}: expected an object with a list of 'frames' that is not empty")
    folder, names = path.parent, []
    shots: list[Shot] = []
    shared = {key: value for key, value in document.items() if key != "frames"}
    try:
        for frame in frames:
            names.append(_name(frame))
    except (KeyError, ValueError) as error:
        raise entry_error(path, f"frame {len(names)}", error) from None
    for frame, name, image in zip(frames, names, relocate(folder, names), strict=True):
        try:
            # A raw MatrixCity block scales its rotations by 0.01. Loading normalises every one.
            key = "rot_mat" if "rot_mat" in frame else "transform_matrix"
            pose = numbers(frame, key, (4, 4), (3, 4))[:3] * _OPENGL_TO_OPENCV
            lens = read_lens(shared | frame, folder, image)
            mask = clean_name(frame["mask_path"]) if frame.get("mask_path") else None
        except (KeyError, ValueError) as error:
            raise entry_error(path, f"frame {len(shots)} ({name})", error) from None
        shots.append(Shot(name, pose, lens, path, folder, image, mask))
    return shots


def _name(frame: Any) -> str:
    if not isinstance(frame, dict):
        raise ValueError(f"expected an object, found {frame!r:.80}")
    if "file_path" not in frame and "frame_index" in frame:
        return f"{number(frame, 'frame_index'):04.0f}.png"
    return clean_name(frame["file_path"])


def _cloud(path: Path, document: dict[str, Any]) -> Cloud:
    folder, model = path.parent, path.parent / "colmap/sparse/0"
    try:
        name = clean_name(document["ply_file_path"]) if document.get("ply_file_path") else None
        applied = None
        if "applied_transform" in document:
            applied = numbers(document, "applied_transform", (3, 4), (4, 4))[:3]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if name:
        ply = existing(folder, name)
        if ply is None:
            raise FileNotFoundError(f"{folder / name}: missing, and {path.name} names it")
        return read_ply(Path(ply))  # nerfstudio has already moved these points with the cameras
    if applied is not None and is_model(model):
        cloud = read_colmap(model, folder).cloud
        return Cloud(cloud.points @ applied[:, :3].T + applied[:, 3], cloud.colors)
    return find_cloud(folder)


def _apply_filename_lists(capture: RawCapture, path: Path, document: dict[str, Any]) -> None:
    """nerfstudio's split. Frames that are in neither the training nor the test list are dropped."""
    names = {shot.name for shot in capture.shots}

    def listed(key: str) -> set[str]:
        entries = document.get(key) or []
        if not isinstance(entries, list) or not all(e and isinstance(e, str) for e in entries):
            raise ValueError(f"{path}: {key!r} must be a list of image paths")
        chosen = set(map(clean_name, entries))
        if chosen - names:
            raise ValueError(f"{path}: {key!r} names {min(chosen - names)}, which no frame has")
        return chosen

    train, val, test = map(listed, ("train_filenames", "val_filenames", "test_filenames"))
    held_out = test or val or (names - train if train else set())
    if held_out:
        used = (train or names - val) | held_out
        capture.shots = [shot for shot in capture.shots if shot.name in used]
        for shot in capture.shots:
            shot.is_test = shot.name in held_out
        capture.split = f"the lists of file names in {path.name}"
