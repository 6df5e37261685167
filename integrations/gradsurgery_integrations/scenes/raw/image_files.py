"""An image file's header, checked against its calibration."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from PIL import ExifTags, Image

from gradsurgery_integrations.scenes.raw.foreign import refuse_stand_in
from gradsurgery_integrations.scenes.raw.lens import (
    PANORAMA,
    Lens,
    Size,
    is_working_size,
    same_shape,
)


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
    except (FileNotFoundError, PermissionError):
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        refuse_stand_in(path)
        raise ValueError(f"{path}: cannot be read as an image: {error}") from None


def measure(path: str, lens: Lens) -> Picture:
    """The image as it fits its calibration.

    COLMAP calibrates the pixels as stored, so the rotation counts only where nothing else fits.
    """
    if lens.model == PANORAMA:
        raise ValueError(f"{path}: a panorama has no pinhole view; cut it into perspective images")

    def fits(size: Size) -> bool:
        calibrated = (lens.width, lens.height)
        return same_shape(size, calibrated) or is_working_size(calibrated, size)

    with open_image(path) as image:
        width, height = image.size
        if fits((width, height)):
            return Picture(path, (width, height), False, has_alpha(image))
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    if is_sideways and fits((height, width)):
        return Picture(path, (height, width), True, has_alpha(image))
    raise ValueError(
        f"{path}: the image is {width}x{height} but its camera is {lens.width:g}x{lens.height:g}; "
        "it may be rescaled after calibration, but not cropped or rotated"
    )
