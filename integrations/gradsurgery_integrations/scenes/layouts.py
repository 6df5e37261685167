"""The folder layouts that are recognised, and the test split that goes with each."""

import os
import posixpath
import re
from pathlib import Path

from gradsurgery_integrations.scenes.colmap import find_model, find_root, is_model, read_colmap
from gradsurgery_integrations.scenes.inria import read_inria
from gradsurgery_integrations.scenes.raw.capture import RawCapture, clean_name, read_json
from gradsurgery_integrations.scenes.transforms import read_split_transforms, read_transforms

_EVAL = re.compile(r"(?<![a-z])eval(?![a-z])")  # as a word, which rules out "medieval"


def read_capture(path: Path) -> RawCapture:
    """The capture at `path`, with its shots sorted by name and its test views marked."""
    capture = _read_file(path) if path.is_file() else _read_folder(path)
    capture.shots.sort(key=lambda shot: shot.name)
    if capture.split is None:
        _hold_out_every(8, capture, "every 8th view by name")
    return capture


def _read_file(path: Path) -> RawCapture:
    if path.suffix in (".bin", ".txt") and is_model(path.parent):
        return _read_model(path.parent, find_root(path.parent))
    document = read_json(path)
    return (read_inria if isinstance(document, list) else read_transforms)(path, document)


def _read_folder(folder: Path) -> RawCapture:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder}: no such scene folder or pose file")
    if model := find_model(folder):
        return _read_model(model, folder)
    if (folder / "transforms_train.json").is_file():
        return read_split_transforms(folder)
    for name in ("transforms.json", "cameras.json"):
        if (folder / name).is_file():
            return _read_file(folder / name)
    if model := next(filter(is_model, [folder, folder / "0"]), find_model(folder / "colmap")):
        return _read_model(model, find_root(model))
    if capture := _read_ucgs(folder):
        return capture
    raise FileNotFoundError(
        f"{folder}: not a scene: expected a COLMAP model in sparse/0, or transforms.json, "
        "transforms_train.json or cameras.json"
    )


def _read_model(model: Path, root: Path) -> RawCapture:
    capture = read_colmap(model, root)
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
    has_both = all(any(kind in name for name in names) for kind in ("aerial", "street"))
    return has_both and (root / "masks").is_dir() and (root / "depths").is_dir()


def _read_ucgs(folder: Path) -> RawCapture | None:
    """One `train*` scene, and `test*` scenes that hold its test views raised and tilted."""
    trains, tests = (
        [(model, root) for root in sorted(folder.glob(pattern)) if (model := find_model(root))]
        for pattern in ("train*", "test*")
    )
    if len(trains) > 1:
        choices = ", ".join(root.name for _, root in trains)
        raise ValueError(f"{folder}: holds several training scenes; name one of {choices}")
    if not trains:
        return None
    capture = _read_model(*trains[0])
    for model, root in tests:
        for shot in read_colmap(model, root).shots:
            if _EVAL.search(posixpath.basename(shot.name)):
                shot.name, shot.is_test = f"{root.name}/{shot.name}", True
                capture.shots.append(shot)
    return capture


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
