"""Files that are not what a reader expects, named for what they are."""

import re
from pathlib import Path

_EXPORT = "which gradsurgery does not read: export a COLMAP model, or train on the folder of photos"
_HEAD_BYTES = 2048
# By how a file begins.
_STAND_INS = {
    rb"version https://\S*(git-lfs|hawser)": "a Git LFS pointer, not the file: run `git lfs pull`",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer, not the file: run `git annex get`",
    rb"(?i)\s*<(!doctype html|html)": "a web page that was saved in place of the file",
    rb"PK\x03\x04": "a zip archive: unpack it first",
}
_POSE_FORMATS = {
    rb"(?s)\x93NUMPY.*'shape': \(\d+, 17\)": "LLFF's poses_bounds.npy",
    rb"(?s)[^{\[]*<document\b.*<(chunk|sensors|cameras)\b": "a Metashape XML export",
    rb"(?s)[^{\[]*<BlocksExchange\b": "a BlocksExchange XML export",
    rb"(?s)[^{\[]*<x:xmpmeta\b.*xcr:": "a RealityScan XMP file",
    rb'(?s)[^{]*\{.*"projection_type".*"focal(_x)?"': "an OpenSfM file",
    rb'(?s)[^{]*\{\s*"sfm_data_version"': "an OpenMVG sfm_data file",
    rb'(?s)[^{]*\{\s*"version".*"(featuresFolders|viewId)"': "a Meshroom file",
    rb"NVM_V3": "a VisualSfM NVM file",
    rb"# Bundle file": "a Bundler file",
}
_POSE_FILES = {
    "poses_bounds.npy": "LLFF's poses_bounds.npy",
    "reconstruction.json": "an OpenSfM file",
}
_POSE_EXTENSIONS = (".npy", ".xml", ".xmp", ".json", ".sfm", ".nvm", ".out")


def refuse_stand_in(path: str | Path) -> None:
    """Raise if the file is a pointer, a web page or an archive."""
    if kind := _kind(Path(path), _STAND_INS):
        raise ValueError(f"{path}: this is {kind}")


def foreign_poses(path: Path) -> str | None:
    """A complaint if the file holds poses in a format that is not read."""
    kind = _kind(path, _POSE_FORMATS) or _POSE_FILES.get(path.name.lower())
    return kind and f"{path}: this is {kind}, {_EXPORT}"


def foreign_poses_in(folder: Path) -> str | None:
    """The same for the first such file in the folder, or in its `opensfm/`."""
    paths = sorted([*folder.glob("*.*"), *folder.glob("opensfm/*.json")])
    files = (path for path in paths if path.suffix.lower() in _POSE_EXTENSIONS and path.is_file())
    return next(filter(None, map(foreign_poses, files)), None)


def _kind(path: Path, kinds: dict[bytes, str]) -> str | None:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return next((kind for start, kind in kinds.items() if re.match(start, head)), None)
