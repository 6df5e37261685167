"""Where a capture's photos are, given the names in its pose file."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from gradsurgery_integrations.scenes.raw.file_index import FileIndex

LARGEST_REDUCTION = 64
_IMAGES_FOLDER = re.compile(r"(?<![^/])images(?=/)", re.IGNORECASE)
# Folders whose files have the photos' names but are something else.
NOT_PHOTOS = re.compile(
    r"(?<![a-z])(mask|depth|normal|seg|segmentation|semantic|thumb|thumbnail)s?(?![a-z])"
    r"|^images_\d\d?$|^(test_renders|__macosx|@eadir)$|^\.(?!geometry$)",
    re.IGNORECASE,
)
_SAMPLED_NAMES = 16
_SEARCHED_FOLDERS = 100


@dataclass(frozen=True)
class ImageFile:
    """An image that was found, perhaps as a smaller copy."""

    path: str
    reduction: int  # N for a file in images_N


@dataclass(frozen=True)
class Placement:
    """Each photo's path, and a remark if the folder is not the one that was to be expected."""

    paths: list[str]
    notes: list[str]


def find_image(files: FileIndex, folder: Path, name: str, downscale: float = 1) -> ImageFile | None:
    """The smallest stored copy of an image that is at least as large as `downscale` needs."""
    if match := _IMAGES_FOLDER.search(name):
        start, end = name[: match.start()], name[match.end() :]
        parent = files.find(folder, start.rstrip("/") or start)
        present = files.listing(parent).spellings if parent else {}
        for reduction in range(min(int(downscale), LARGEST_REDUCTION), 1, -1):
            copy = f"images_{reduction}"
            if copy in present and (path := files.image(folder, start + copy + end)):
                return ImageFile(path, reduction)
    path = files.image(folder, name)
    return ImageFile(path, 1) if path else None


def place_photos(
    files: FileIndex, folder: Path, names: Sequence[str], usual: Sequence[str]
) -> Placement:
    """Paths under `folder` for all the names, by one prefix: the one that finds most of them.

    The `usual` prefixes are tried first, then the other sub-folders. Leading folders that all
    names share may be dropped, as they may be another machine's. Two names never become one.
    """
    pairs = zip(min(names).split("/")[:-1], max(names).split("/")[:-1], strict=False)
    shared = [part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    starts = [sum(len(part) + 1 for part in shared[:count]) for count in range(len(shared) + 1)]
    sample = [*names[:: len(names) // _SAMPLED_NAMES + 1], names[-1]]

    def best(prefixes: Sequence[str]) -> list[tuple[str, int]]:
        found = {
            (prefix, start): sum(
                find_image(files, folder, _joined(prefix, name[start:]), LARGEST_REDUCTION)
                is not None
                for name in sample
            )
            for prefix in prefixes
            for start in starts
        }
        most = max(found.values(), default=0)
        return [choice for choice, count in found.items() if count == most > 0]

    notes = []
    if not (choices := best(usual)):
        choices = best(_other_folders(files, folder))
        homes = (os.path.dirname(prefix + names[0][start:]) + "/" for prefix, start in choices)
        places = list(dict.fromkeys(homes))
        if len(places) == 1:
            notes = [f"Found the photos in {folder / places[0]}."]
        elif places:
            choices = []
            notes = [f"Photos of these names are in {' and '.join(places)}: rename one to images/."]
    prefix, start = choices[0] if choices else (usual[0], 0)
    return Placement([_joined(prefix, name[start:]) for name in names], notes)


def _joined(prefix: str, name: str) -> str:
    return name if os.path.isabs(name) else prefix + name


def _other_folders(files: FileIndex, folder: Path) -> list[str]:
    children = [name for name in files.listing(folder).folders if not NOT_PHOTOS.search(name)]
    return [f"{name}/{below}" for name in children[:_SEARCHED_FOLDERS] for below in ("", "images/")]
