"""Which mask file belongs to which photo, by one rule for every format.

A mask is an image with the word "mask" in its own name, beside the photo, or in the name of a
folder beside or above it. Without that word and the extensions, it has the photo's name.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gradsurgery_integrations.scenes.raw.file_index import (
    FileIndex,
    folded,
    is_image,
    without_extension,
)

_MASK_WORD = re.compile(r"^[._]?masks?(?:[._ -]|$)|[._ -]masks?(?=[._ -]|$)")
_INVERTED_PREFIX = "dynamic_mask_"  # instant-ngp's, in which white marks what to leave out


@dataclass(frozen=True)
class MaskMatches:
    """Each photo's mask, if it has one, and the mask files that belong to no photo."""

    masks: list[str | None]
    unmatched: list[str]


@dataclass(frozen=True)
class _Candidate:
    path: str
    scope: Path  # the folder that holds its photo, at any depth
    folders: tuple[str, ...] = ()  # how the path of the photo's folder ends
    reduction: int = 1  # N for a file in masks_N


def is_inverted(path: str) -> bool:
    return folded(os.path.basename(path)).startswith(_INVERTED_PREFIX)


def has_mask_word(name: str) -> bool:
    return _MASK_WORD.search(folded(name)) is not None


def match_masks(
    files: FileIndex, photos: Sequence[tuple[Path, str]], taken: Sequence[str] = ()
) -> MaskMatches:
    """`photos` are each a scene folder and a path in it. `taken` are files with another use."""
    paths = [Path(os.path.abspath(root / name)) for root, name in photos]
    by_name: dict[str, list[tuple[int, tuple[str, ...]]]] = defaultdict(list)
    for index, path in enumerate(paths):
        for key in {folded(path.name), without_extension(folded(path.name))}:
            by_name[key].append((index, _parts(path.parent)))
    homes = {(root, path.parent): None for (root, _), path in zip(photos, paths, strict=True)}
    in_use = set(map(os.path.abspath, taken))
    masks: list[str | None] = [None] * len(paths)
    unmatched = []
    names_in_use = {_stem(path) for path in in_use if has_mask_word(Path(path).parent.name)}
    for mask in sorted(_candidates(files, list(homes)), key=_precedence):
        if mask.path in in_use:
            continue
        owner = _owner(mask, by_name)
        if owner is not None and masks[owner] is None:
            masks[owner] = mask.path
        elif mask.reduction == 1 or (owner is None and _stem(mask.path) not in names_in_use):
            unmatched.append(mask.path)
    return MaskMatches(masks, sorted(unmatched))


def _candidates(files: FileIndex, homes: list[tuple[Path, Path]]) -> Iterator[_Candidate]:
    searched: dict[Path, None] = {}
    for root, home in homes:
        top = Path(os.path.abspath(root))
        top = top if home.is_relative_to(top) else home.parent
        searched |= {f: None for f in (home, *home.parents) if f.is_relative_to(top)}
    for folder in searched:
        if not (real := files.find(folder.anchor, str(folder.relative_to(folder.anchor)))):
            continue
        listing = files.listing(real)
        for name in filter(has_mask_word, filter(is_image, listing.files)):
            yield _Candidate(os.path.join(real, name), folder)
        for child in filter(has_mask_word, listing.folders):
            # `masks` and `masks_4` serve all photos here, and `left_masks` those in `left`.
            rest = _MASK_WORD.sub("", folded(child), count=1)
            scope = folder if not rest or rest.isdecimal() else folder / rest
            for name in files.images_under(os.path.join(real, child)):
                path = os.path.join(real, child, name)
                reduction = int(rest) if rest.isdecimal() else 1
                yield _Candidate(path, scope, _parts(Path(name).parent), reduction)


def _owner(mask: _Candidate, by_name: dict[str, list[tuple[int, tuple[str, ...]]]]) -> int | None:
    """The photo nearest to the mask among those that its name fits, unless there are several."""
    scope = _parts(mask.scope)
    for key in _photo_names(folded(os.path.basename(mask.path))):
        fitting = sorted(
            (len(parts), index)
            for index, parts in by_name.get(key, [])
            if parts[: len(scope)] == scope
            and parts[max(len(scope), len(parts) - len(mask.folders)) :] == mask.folders
        )
        if fitting:
            return fitting[0][1] if len(fitting) == 1 or fitting[0][0] < fitting[1][0] else None
    return None


def _photo_names(name: str) -> Iterator[str]:
    """What the photo may be called, from the most to the least literal reading."""
    stem = without_extension(name)
    bare = stem.removeprefix(_INVERTED_PREFIX)
    bare = _MASK_WORD.sub("", stem) if bare == stem else bare
    yield from (name, stem, bare, without_extension(bare))


def _precedence(mask: _Candidate) -> tuple[int, int, bool, str]:
    """Full size before reduced, a name with the photo's extension before one without, PNG first."""
    return mask.reduction, -len(_stem(mask.path)), not mask.path.endswith(".png"), mask.path


def _stem(path: str) -> str:
    return without_extension(folded(os.path.basename(path)))


def _parts(folder: Path) -> tuple[str, ...]:
    return tuple(map(folded, folder.parts))
