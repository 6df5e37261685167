"""From each view's record to the files of its photo and mask."""

import os
from collections import defaultdict
from pathlib import Path

from gradsurgery_integrations.scenes.photos import PhotoSource
from gradsurgery_integrations.scenes.raw.capture import Fault, Shot
from gradsurgery_integrations.scenes.raw.file_index import FileIndex
from gradsurgery_integrations.scenes.raw.image_files import measure
from gradsurgery_integrations.scenes.raw.masks import match_masks
from gradsurgery_integrations.scenes.raw.notes import named
from gradsurgery_integrations.scenes.raw.photo_search import (
    LARGEST_REDUCTION,
    ImageFile,
    find_image,
)

NO_PHOTO = "No photo"


def photo_sources(
    shots: list[Shot], downscale: float, max_width: int | None
) -> tuple[list[PhotoSource | None], list[str]]:
    """Each shot's source, and notes. A shot that has none is given a fault."""
    files = FileIndex()
    images = [find_image(files, shot.folder, shot.image, downscale) for shot in shots]
    _give_each_file_one_owner(shots, images)
    masks, notes = _masks(files, shots, images)
    sources: list[PhotoSource | None] = [None] * len(shots)
    widths = []
    for index, (shot, image, mask) in enumerate(zip(shots, images, masks, strict=True)):
        if image is None:
            shot.fault = shot.fault or _missing(files, shot)
        if shot.fault or image is None:
            continue
        try:
            if shot.mask and mask is None:
                raise FileNotFoundError(f"{shot.folder / shot.mask}: mask of {shot.name} not found")
            picture = measure(image.path, shot.lens)
            mask_picture = measure(mask, shot.lens) if mask else None
        except (ValueError, OSError) as error:
            shot.fault = Fault("Unusable photo or mask", error)
            continue
        factor = downscale / image.reduction
        if max_width is not None and picture.size[0] / factor > max_width:
            factor = picture.size[0] / max_width
            widths.append(picture.size[0])
        lens = shot.lens.for_photo(picture.size).reduced(factor)
        sources[index] = PhotoSource(picture, mask_picture, lens)
    if widths:
        notes.append(
            f"Shrank {len(widths)} photos from up to {max(widths):,} to {max_width:,} pixels wide. "
            "--downscale 1 keeps their size."
        )
    return sources, notes


def _give_each_file_one_owner(shots: list[Shot], images: list[ImageFile | None]) -> None:
    """A photo that is missing must not be stood in for by another view's, of a similar name."""
    claims = defaultdict(list)
    for index, image in enumerate(images):
        if image:
            claims[image.path].append(index)
    for path, indices in claims.items():
        owner = min(indices, key=lambda i: (shots[i].name not in path, shots[i].is_test))
        for index in indices:
            if shots[index].name != shots[owner].name:
                images[index] = None


def _missing(files: FileIndex, shot: Shot) -> Fault:
    smaller = find_image(files, shot.folder, shot.image, LARGEST_REDUCTION)
    hint = ""
    if smaller and smaller.reduction > 1:
        hint = f"; there is a copy for a downscale of {smaller.reduction}"
    return Fault(NO_PHOTO, FileNotFoundError(f"{shot.folder / shot.image}: image not found{hint}"))


def _masks(
    files: FileIndex, shots: list[Shot], images: list[ImageFile | None]
) -> tuple[list[str | None], list[str]]:
    """The mask that a shot's record names, else the one that the search finds."""
    stated = [files.image(shot.folder, shot.mask) if shot.mask else None for shot in shots]
    taken = [*filter(None, stated), *(image.path for image in images if image)]
    found = match_masks(files, [(shot.folder, shot.image) for shot in shots], taken)
    masks = [own or other for own, other in zip(stated, found.masks, strict=True)]
    notes = []
    if count := sum(mask is not None for mask in masks):
        notes.append(f"Found masks for {count} of {len(shots)} photos.")
    if found.unmatched:
        names = [
            Path(os.path.relpath(path, shots[0].folder)).as_posix() for path in found.unmatched
        ]
        notes.append(f"{len(names)} mask files match no photo and are not used: {named(names)}.")
    return masks, notes
