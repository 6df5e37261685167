"""`transforms.json` as Blender, instant-ngp, nerfstudio and MatrixCity write it."""

from functools import partial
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
    require_object,
)
from gradsurgery_integrations.scenes.raw.file_index import FileIndex
from gradsurgery_integrations.scenes.raw.image_files import open_image
from gradsurgery_integrations.scenes.raw.photo_search import (
    LARGEST_REDUCTION,
    find_image,
    place_photos,
)
from gradsurgery_integrations.scenes.raw.ply import find_cloud, read_ply
from gradsurgery_integrations.scenes.transforms_lens import read_lens, standard_fields

_OPENGL_TO_OPENCV = np.array([1.0, -1.0, -1.0, 1.0])  # flips the camera's y and z axes


def read_transforms(path: Path, document: Any) -> RawCapture:
    shots, notes = _shots(path, document)
    capture = RawCapture(shots, _cloud(path, document), photo_notes=notes)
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
            for shot in _shots(path, document)[0]:
                shot.is_test = True
                capture.shots.append(shot)
            capture.split = f"the frames of {path.name}"
            break
    return capture


def _shots(path: Path, document: Any) -> tuple[list[Shot], list[str]]:
    frames = document.get("frames") if isinstance(document, dict) else None
    if not isinstance(frames, list) or not frames:
        raise ValueError(f"{path}: expected an object with a list of 'frames' that is not empty")
    folder, names = path.parent, []
    shots: list[Shot] = []
    shared = standard_fields({key: value for key, value in document.items() if key != "frames"})
    try:
        for frame in frames:
            names.append(_name(require_object(frame)))
    except (KeyError, ValueError) as error:
        raise entry_error(path, f"frame {len(names)}", error) from None
    files = FileIndex()
    placement = place_photos(files, folder, names, ["", "images/"])
    for frame, name, image in zip(frames, names, placement.paths, strict=True):
        try:
            # A raw MatrixCity block scales its rotations by 0.01. Loading normalises every one.
            key = "rot_mat" if "rot_mat" in frame else "transform_matrix"
            pose = numbers(frame, key, (4, 4), (3, 4))[:3] * _OPENGL_TO_OPENCV
            lens = read_lens(shared, standard_fields(frame), partial(_size, files, folder, image))
            mask = clean_name(frame["mask_path"]) if frame.get("mask_path") else None
            shots.append(Shot(name, pose, lens, path, folder, image, mask))
        except (KeyError, ValueError) as error:
            cause = entry_error(path, f"frame {len(shots)} ({name})", error)
            shots.append(Shot.failed(name, folder, image, cause))
    return shots, placement.notes


def _size(files: FileIndex, folder: Path, image: str) -> tuple[int, int] | None:
    file = find_image(files, folder, image) or find_image(files, folder, image, LARGEST_REDUCTION)
    if file is None:
        return None
    with open_image(file.path) as opened:
        return opened.width * file.reduction, opened.height * file.reduction


def _name(frame: dict[str, Any]) -> str:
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
        ply = FileIndex().find(folder, name)
        if ply is None:
            raise FileNotFoundError(f"{folder / name}: missing, and {path.name} names it")
        return read_ply(Path(ply))  # nerfstudio has already moved these points with the cameras
    if applied is not None and is_model(model):
        cloud = read_colmap(model, folder).cloud
        return Cloud(cloud.points @ applied[:, :3].T + applied[:, 3], cloud.colors, cloud.notes)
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
