"""The folder layouts that are recognised, and the test split that goes with each."""

import os
import posixpath
import re
from pathlib import Path

from gradsurgery_integrations.scenes.colmap import (
    find_root,
    is_model,
    largest,
    models_in,
    read_colmap,
)
from gradsurgery_integrations.scenes.inria import read_inria
from gradsurgery_integrations.scenes.raw.capture import RawCapture, clean_name, read_json
from gradsurgery_integrations.scenes.raw.foreign import foreign_poses, foreign_poses_in
from gradsurgery_integrations.scenes.transforms import read_split_transforms, read_transforms

_POSE_FILES = ("transforms_train.json", "transforms.json", "cameras.json")
_EVAL = re.compile(r"(?<![a-z])eval(?![a-z])")  # as a word, which rules out "medieval"
_KINDS = ("aerial", "street")
_SHIFTED = re.compile(r"test[\d.]+(?P<tilt>d\d+)?")  # UC-GS: the height, and degrees downwards


class NoPosesError(FileNotFoundError):
    """A folder exists, and holds no poses."""


class ForeignPosesError(NoPosesError, ValueError):
    """A folder holds poses only in a format that is not read."""


def read_capture(path: Path, root: Path | None = None) -> RawCapture:
    """The capture at `path`, with its shots sorted by name and its test views marked.

    With a `root`, that is the folder of the photos, and `path` that of a COLMAP model.
    """
    if root is not None:
        capture = _read_model([path], root)
    else:
        capture = _read_file(path) if path.is_file() else _read_folder(path)
    capture.shots.sort(key=lambda shot: shot.name)
    if capture.split is None:
        hold_out_by_default(capture)
    _part_aerial_from_street(capture)
    return capture


def _part_aerial_from_street(capture: RawCapture) -> None:
    """HorizonGS and MatrixCity are reported in two parts, which the images' paths tell apart."""
    tests = [shot for shot in capture.shots if shot.is_test and shot.test_set is None]
    kinds = [next((kind for kind in _KINDS if kind in shot.name), None) for shot in tests]
    if set(kinds) == set(_KINDS):
        for shot, kind in zip(tests, kinds, strict=True):
            shot.test_set = kind


def hold_out_by_default(capture: RawCapture) -> None:
    _hold_out_every(8, capture, "every 8th view by name")


def first_model(path: Path) -> Path:
    """Where the folder has several models, a file of the first, as the first release chose."""
    models = _models(path) if path.is_dir() else []
    files = (models[0] / name for name in ("images.bin", "images.txt") if len(models) > 1)
    return next(filter(Path.is_file, files), path)


def _models(folder: Path) -> list[Path]:
    """The models that a folder stands for. A pose file comes before any but those in `sparse`."""
    models = models_in(folder / "sparse")
    if models or any(os.path.isfile(folder / name) for name in _POSE_FILES):
        return models
    return models_in(folder) or models_in(folder / "colmap/sparse")


def _read_file(path: Path) -> RawCapture:
    if path.suffix in (".bin", ".txt") and is_model(path.parent):
        return _read_model([path.parent], find_root(path.parent))
    try:
        document = read_json(path)
        return (read_inria if isinstance(document, list) else read_transforms)(path, document)
    except ValueError:
        if complaint := foreign_poses(path):
            raise ValueError(complaint) from None
        raise


def _read_folder(folder: Path) -> RawCapture:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder}: no such scene folder or pose file")
    if models := _models(folder):
        is_scene = models[0].is_relative_to(folder / "sparse")
        return _read_model(models, folder if is_scene else find_root(models[0]))
    if (folder / _POSE_FILES[0]).is_file():
        return read_split_transforms(folder)
    for name in _POSE_FILES[1:]:
        if (folder / name).is_file() and not foreign_poses(folder / name):
            return _read_file(folder / name)
    if capture := _read_ucgs(folder):
        return capture
    if nested := _nested_poses(folder):
        capture = read_capture(nested)
        capture.notes.insert(0, f"Found the poses in {nested}.")
        return capture
    if complaint := foreign_poses_in(folder):
        raise ForeignPosesError(complaint)
    raise NoPosesError(
        f"{folder}: not a scene: expected a COLMAP model in sparse/0, or transforms.json, "
        "transforms_train.json or cameras.json"
    )


def _nested_poses(folder: Path) -> Path | None:
    """Poses under another name or a folder down, which structure from motion must not ignore."""
    found = [path for path in folder.glob("*.json") if path.name.lower().startswith("transforms")]
    for child in filter(Path.is_dir, folder.glob("*")):
        if _models(child) or any(os.path.isfile(child / name) for name in _POSE_FILES[:2]):
            found.append(child)
    if len(found) > 1:
        choices = ", ".join(sorted(path.name for path in found))
        raise ValueError(f"{folder}: holds several scenes; name one of {choices}")
    return next(iter(found), None)


def _read_model(models: list[Path], root: Path) -> RawCapture:
    model = largest(models)
    capture = read_colmap(model, root)
    if len(models) > 1:
        capture.notes.append(
            f"Of {len(models)} COLMAP models, read the one with most images: {model}, "
            f"with {len(capture.shots)}. Name another's folder to read that."
        )
    names = [shot.name for shot in capture.shots]
    evaluated = {name for name in names if _EVAL.search(posixpath.basename(name))}
    if (model / "test.txt").is_file():
        _hold_out(_listed(model / "test.txt", names), capture, "the names in test.txt")
    elif 0 < len(evaluated) < len(names):
        _hold_out(evaluated, capture, "the images with 'eval' in their name (UC-GS)")
    elif _is_horizon_gs(names, root):
        _hold_out_every(32, capture, "every 32nd view by name (HorizonGS)")
    return capture


def _is_horizon_gs(names: list[str], root: Path) -> bool:
    has_both = all(any(kind in name for name in names) for kind in _KINDS)
    return has_both and (root / "masks").is_dir() and (root / "depths").is_dir()


def _read_ucgs(folder: Path) -> RawCapture | None:
    """One `train*` scene, and `test*` scenes that hold its test views raised and tilted."""
    trains, tests = (
        [
            (found, root)
            for root in sorted(folder.glob(pattern))
            if (found := models_in(root / "sparse"))
        ]
        for pattern in ("train*", "test*")
    )
    if len(trains) > 1:
        choices = ", ".join(root.name for _, root in trains)
        raise ValueError(f"{folder}: holds several training scenes; name one of {choices}")
    if not trains:
        return None
    capture = _read_model(*trains[0])
    for shot in capture.shots:
        shot.test_set = "held-out" if shot.is_test and tests else None
    sets = [_shifted_set(root.name) for _, root in tests]
    for (models, root), test_set in zip(tests, sets, strict=True):
        for shot in read_colmap(largest(models), root).shots:
            if _EVAL.search(posixpath.basename(shot.name)):
                shot.name, shot.is_test = f"{root.name}/{shot.name}", True
                shot.test_set = test_set if sets.count(test_set) == 1 else root.name
                capture.shots.append(shot)
    return capture


def _shifted_set(folder: str) -> str:
    match = _SHIFTED.fullmatch(folder)
    return folder if match is None else "tilted" if match["tilt"] else "raised"


def _listed(path: Path, names: list[str]) -> set[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 text: {error}") from None
    listed = {clean_name(line.strip()) for line in lines if line.strip()}
    stems = {name: os.path.splitext(name)[0] for name in names}
    if unknown := listed - stems.keys() - set(stems.values()):
        raise ValueError(f"{path}: names {min(unknown)}, which is not in the model")
    return {name for name, stem in stems.items() if name in listed or stem in listed}


def _hold_out(names: set[str], capture: RawCapture, split: str) -> None:
    for shot in capture.shots:
        shot.is_test = shot.name in names
    capture.split = split


def _hold_out_every(step: int, capture: RawCapture, split: str) -> None:
    for shot in sorted(capture.shots, key=lambda shot: shot.name)[::step]:
        shot.is_test = True
    capture.split = split
