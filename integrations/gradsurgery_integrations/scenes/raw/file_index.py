"""Files by name, whatever a copy between systems or a converter did to the spelling."""

import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

IMAGE_EXTENSIONS = (
    ".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".jfif", ".avif", ".ppm", ".pgm",
)  # fmt: skip
_EXTENSION = re.compile(r"(?<=.)\.[a-z][a-z0-9]{1,3}$")  # which `.001` is not


def folded(name: str) -> str:
    """The same for names that differ in letter case, or in how accents are stored."""
    return unicodedata.normalize("NFC", name).casefold()


def without_extension(folded_name: str) -> str:
    return _EXTENSION.sub("", folded_name)


def is_image(name: str) -> bool:
    """Hidden files are not: macOS leaves a `._NAME.jpg` of metadata beside each photo."""
    return name.lower().endswith(IMAGE_EXTENSIONS) and not name.startswith(".")


@dataclass
class Listing:
    """The names in one folder, sorted."""

    folders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    spellings: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


class FileIndex:
    """Finds files, listing each folder at most once. The exact spelling always comes first."""

    def __init__(self) -> None:
        self._listings: dict[str, Listing] = {}

    def listing(self, folder: str | Path) -> Listing:
        """Empty for a folder that is absent or may not be read."""
        folder = os.fspath(folder)
        if folder not in self._listings:
            _, folders, files = next(os.walk(folder), ("", [], []))
            listing = self._listings[folder] = Listing(sorted(folders), sorted(files))
            for name in (*folders, *files):
                listing.spellings[folded(name)].append(name)
        return self._listings[folder]

    def find(self, folder: str | Path, name: str) -> str | None:
        """The file or folder at `name`, unless several fit it equally."""
        path = os.path.join(folder, name)
        if os.path.exists(path):
            return path
        above, last = os.path.split(name)
        parent = self.find(folder, above) if above not in ("", name) else os.fspath(folder)
        return self._entry(parent, folded(last)) if parent else None

    def image(self, folder: str | Path, name: str) -> str | None:
        """The image at `name`, or else the one that has an extension more, or another."""
        exact = self.find(folder, name)
        exact = exact if exact and os.path.isfile(exact) else None
        above, last = os.path.split(name)
        if (exact and is_image(last)) or not (parent := self.find(folder, above)):
            return exact
        stems = folded(last), without_extension(folded(last))
        found = (self._entry(parent, stem + end) for stem in stems for end in IMAGE_EXTENSIONS)
        return next(filter(None, found), exact)

    def images_under(self, folder: str, above: frozenset[str] = frozenset()) -> list[str]:
        """Every image at any depth, relative to `folder`. Links are followed, but not in loops."""
        real = os.path.realpath(folder)
        if real in above:
            return []
        listing = self.listing(folder)
        return list(filter(is_image, listing.files)) + [
            f"{child}/{name}"
            for child in listing.folders
            for name in self.images_under(os.path.join(folder, child), above | {real})
        ]

    def _entry(self, folder: str, folded_name: str) -> str | None:
        names = self.listing(folder).spellings.get(folded_name, [])
        return os.path.join(folder, names[0]) if len(names) == 1 else None
