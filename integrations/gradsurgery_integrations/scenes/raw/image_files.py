"""A view's image and mask on disk, checked against its calibration."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from PIL import ExifTags, Image

from gradsurgery_integrations.scenes.raw.lens import PANORAMA, Lens, Size, same_shape

EXTENSIONS = (".png", ".jpg", ".jpeg", ".PNG", ".JPG", ".JPEG", ".webp", ".tif", ".tiff", ".bmp")
IMAGES_FOLDER = re.compile(r"(?<![^/])images(?=/)")


@dataclass(frozen=True)
class ImageFile:
    """An image that was found, perhaps as a smaller copy."""

    path: str
    reduction: int  # N for a file in images_N


@dataclass(frozen=True)
class Picture:
    """An image file whose header has been read."""

    path: str
    size: Size  # once rotated
    rotate: bool  # whether its EXIF rotation applies
    has_alpha: bool


def has_alpha(image: Image.Image) -> bool:
    return "transparency" in image.info or image.mode.endswith(("A", "a"))


@contextmanager
def open_image(path: str) -> Iterator[Image.Image]:
    """Open an image; a failure to decode it, now or inside the block, names the file."""
    try:
        with Image.open(path) as image:
            yield image
    except FileNotFoundError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: cannot be read as an image: {error}") from None


def existing(folder: Path, *names: str) -> str | None:
    """The first of the names that is a file. macOS stores accents decomposed, others do not."""
    for name in names:
        for spelling in dict.fromkeys((name, unicodedata.normalize("NFD", name))):
            path = os.path.join(folder, spelling)
            if os.path.isfile(path):
                return path
    return None


def find_image(folder: Path, name: str, downscale: float = 1) -> ImageFile | None:
    """The smallest stored copy of an image that is at least as large as `downscale` needs."""
    for reduction in range(min(int(downscale), 64), 1, -1):
        copy, replaced = IMAGES_FOLDER.subn(f"images_{reduction}", name, count=1)
        if replaced and os.path.isdir(os.path.join(folder, os.path.dirname(copy))):
            stem = os.path.splitext(copy)[0]  # reduced copies are often saved in another format
            if path := existing(folder, copy, *(stem + ending for ending in EXTENSIONS)):
                return ImageFile(path, reduction)
    path = existing(folder, name, *(name + ending for ending in EXTENSIONS))
    return ImageFile(path, 1) if path else None


def find_mask(folder: Path, name: str) -> str | None:
    """An image's mask under `masks/`, in any of the ways that tools name it."""
    stem = os.path.splitext(name)[0]
    names = (f"masks/{n}" for n in (f"{name}.png", name, f"{stem}.png", f"{stem}.jpg"))
    return next((name for name in names if existing(folder, name)), None)


def relocate(folder: Path, names: Sequence[str], prefix: str = "") -> list[str]:
    """Paths under `folder` for names that may begin with the folders of another machine.

    Only folders that all names share are dropped, so two names never become one.
    """
    pairs = zip(min(names).split("/")[:-1], max(names).split("/")[:-1], strict=False)
    shared = [part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    for dropped in range(len(shared) + 1):
        start = sum(len(part) + 1 for part in shared[:dropped])
        if any(find_image(folder, prefix + name[start:], 64) for name in (names[0], names[-1])):
            return [prefix + name[start:] for name in names]
    return [prefix + name for name in names]


def measure(path: str, lens: Lens) -> Picture:
    """The image as it fits its calibration.

    COLMAP calibrates the pixels as stored, so the rotation counts only where nothing else fits.
    """
    if lens.model == PANORAMA:
        raise ValueError(f"{path}: a panorama has no pinhole view; cut it into perspective images")
    calibrated = (lens.width, lens.height)
    with open_image(path) as image:
        width, height = image.size
        if same_shape((width, height), calibrated):
            return Picture(path, (width, height), False, has_alpha(image))
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    if is_sideways and same_shape((height, width), calibrated):
        return Picture(path, (height, width), True, has_alpha(image))
    raise ValueError(
        f"{path}: the image is {width}x{height} but its camera is {lens.width:g}x{lens.height:g}; "
        "it may be rescaled after calibration, but not cropped or rotated"
    )
