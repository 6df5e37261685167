"""The photos in a folder without poses, and the physical camera that took each."""

import os
import posixpath
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path

import pycolmap
from PIL import ExifTags

from gradsurgery_integrations.scenes.photos import PhotoSource
from gradsurgery_integrations.scenes.raw.file_index import FileIndex, is_image
from gradsurgery_integrations.scenes.raw.image_files import measure, open_image
from gradsurgery_integrations.scenes.raw.lens import Lens
from gradsurgery_integrations.scenes.raw.masks import has_mask_word, match_masks
from gradsurgery_integrations.scenes.raw.notes import named
from gradsurgery_integrations.scenes.raw.photo_search import NOT_PHOTOS
from gradsurgery_integrations.scenes.sfm.features import at_working_size

_UNREAD = (
    ".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".exr", ".mp4", ".mov",
)  # fmt: skip
_RESULT_FILES = {"checkpoint.pt", "splats.ply", "comparison.json"}
_TAG = ExifTags.Base
_BODY_TAGS = (_TAG.Make, _TAG.Model)
_LENS_TAGS = (_TAG.BodySerialNumber, _TAG.LensModel, _TAG.FocalLength, _TAG.FocalLengthIn35mmFilm)


@dataclass
class PhotoFolder:
    """Photos sorted by name, at the size that features are found at."""

    names: list[str] = field(default_factory=list)
    sources: list[PhotoSource] = field(default_factory=list)
    devices: list[Hashable] = field(default_factory=list)  # equal where one calibration serves
    notes: list[str] = field(default_factory=list)

    def cameras(self) -> list[pycolmap.Camera]:
        """Each photo's camera, with a first focal length from EXIF where that has one."""
        shared: dict[Hashable, pycolmap.Camera] = {}
        for device, source in zip(self.devices, self.sources, strict=True):
            if device not in shared:
                shared[device] = _first_guess(source)
                shared[device].camera_id = len(shared)
        return [shared[device] for device in self.devices]


def read_photo_folder(root: Path) -> PhotoFolder:
    """The photos at any depth, or if there is an `images/` those in it. Masks are not photos."""
    files, folder = FileIndex(), PhotoFolder()
    inner = files.find(root, "images")
    found = _files(files, root, os.path.basename(inner) + "/") if inner else []
    found = found if any(map(is_image, found)) else _files(files, root, "")
    names = sorted(filter(is_image, found))
    plain = [name for name in names if not has_mask_word(posixpath.basename(name))]
    if any(match_masks(files, [(root, name) for name in plain]).masks):
        names = plain
    paths = [os.path.join(root, name) for name in names]
    masks = match_masks(files, [(root, name) for name in names], paths).masks
    faults = {}
    for name, path, mask in zip(names, paths, masks, strict=True):
        try:
            name.encode()  # a COLMAP model holds UTF-8
            source, device = _describe(path, mask)
        except (ValueError, OSError) as error:
            faults[name] = error
            continue
        folder.names.append(name)
        folder.sources.append(source)
        folder.devices.append(device)
    if faults:
        cause = next(iter(faults.values()))
        folder.notes.append(f"Left out {len(faults)} photos: {named(list(faults))} ({cause}).")
    stems = {posixpath.splitext(name)[0] for name in names}
    unread = [
        name
        for name in found
        if name.lower().endswith(_UNREAD) and posixpath.splitext(name)[0] not in stems
    ]
    if unread:
        folder.notes.append(f"Convert these to JPEG or PNG photos to use them: {named(unread)}.")
    return folder


def _files(
    files: FileIndex, root: Path, below: str, above: frozenset[str] = frozenset()
) -> list[str]:
    real, listing = os.path.realpath(root / below), files.listing(root / below)
    if real in above or (below and _RESULT_FILES & set(listing.files)):
        return []
    found = [below + name for name in listing.files if not name.startswith(".")]
    for child in listing.folders:
        if not NOT_PHOTOS.search(child):
            found += _files(files, root, f"{below}{child}/", above | {real})
    return found


def _describe(path: str, mask: str | None) -> tuple[PhotoSource, Hashable]:
    with open_image(path) as image:
        (width, height), exif = image.size, image.getexif()
        body = tuple(str(exif.get(tag, "")) for tag in _BODY_TAGS)
        optics = tuple(str(exif.get_ifd(ExifTags.IFD.Exif).get(tag, "")) for tag in _LENS_TAGS)
    lens = Lens(width, height, width, width, width / 2, height / 2)  # only its size is used
    source = PhotoSource(measure(path, lens), measure(mask, lens) if mask else None, lens)
    # Without EXIF, photos of one size in one folder are taken to share a camera.
    return at_working_size(source), (body if any(body) else Path(path).parent, optics, image.size)


def _first_guess(source: PhotoSource) -> pycolmap.Camera:
    width, height = int(source.lens.width), int(source.lens.height)
    try:
        camera = pycolmap.infer_camera_from_image(source.image.path)
    except (ValueError, RuntimeError):  # a format that only Pillow reads
        model, focal = pycolmap.CameraModelId.SIMPLE_RADIAL, 1.2 * max(width, height)
        return pycolmap.Camera.create_from_model_id(0, model, focal, width, height)
    camera.rescale(width, height)
    return camera
