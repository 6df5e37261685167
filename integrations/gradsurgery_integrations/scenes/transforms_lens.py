"""The calibration fields of a `transforms.json` frame."""

import math
from pathlib import Path
from typing import Any

from gradsurgery_integrations.scenes.raw.capture import number, numbers
from gradsurgery_integrations.scenes.raw.image_files import find_image, open_image
from gradsurgery_integrations.scenes.raw.lens import PANORAMA, Lens

_COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")  # the order of `distortion_params`
_PERSPECTIVE = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
_FISHEYE = ("OPENCV_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE")
_NOMINAL_SIZE = (1000.0, 1000.0)


def read_lens(fields: dict[str, Any], folder: Path, image: str) -> Lens:
    """`fields` are the frame's own, over the ones that all frames share."""
    width, height = _size(fields, folder, image)
    model = "OPENCV_FISHEYE" if fields.get("is_fisheye") else fields.get("camera_model") or "OPENCV"
    if model == PANORAMA:
        return Lens.panorama(width, height)
    fx, fy = _focal_length(fields, "x", width), _focal_length(fields, "y", height)
    if fx is None and fy is None:
        raise ValueError("no focal length: expected 'fl_x' or 'camera_angle_x'")
    focal = [length for length in (fx, fy) if length is not None]
    centre = number(fields, "cx", width / 2), number(fields, "cy", height / 2)
    pinhole = (width, height, focal[0], focal[-1], *centre)

    if "distortion_params" in fields:
        k1, k2, k3, k4, p1, p2 = numbers(fields, "distortion_params", (6,)).tolist()
    else:
        k1, k2, k3, k4, p1, p2 = (number(fields, key, 0.0) for key in _COEFFICIENTS)
    if model in _FISHEYE:
        return Lens(*pinhole, "OPENCV_FISHEYE", (k1, k2, k3, k4))
    if model == "FULL_OPENCV":
        k5, k6 = number(fields, "k5", 0.0), number(fields, "k6", 0.0)
        return Lens(*pinhole, "FULL_OPENCV", (k1, k2, p1, p2, k3, k4, k5, k6))
    if model in _PERSPECTIVE:
        return Lens(*pinhole, "FULL_OPENCV", (k1, k2, p1, p2, k3, 0, 0, 0), radial8=k4)
    known = ", ".join((*_PERSPECTIVE, *_FISHEYE))
    raise ValueError(f"unknown camera_model {model!r}; expected one of {known}")


def _size(fields: dict[str, Any], folder: Path, image: str) -> tuple[float, float]:
    if fields.get("w") is not None and fields.get("h") is not None:
        return number(fields, "w"), number(fields, "h")
    file = find_image(folder, image) or find_image(folder, image, downscale=64)
    if file is None:  # the poses are still usable, and asking for the photos fails by name
        return _NOMINAL_SIZE
    with open_image(file.path) as opened:
        return opened.width * file.reduction, opened.height * file.reduction


def _focal_length(fields: dict[str, Any], axis: str, extent: float) -> float | None:
    if fields.get(f"fl_{axis}") is not None:
        return number(fields, f"fl_{axis}")
    key = f"camera_angle_{axis}"
    if fields.get(key) is None or fields.get("fl_x") is not None:  # then the pixels are square
        return None
    angle = number(fields, key)
    if not 0 < angle < math.pi:
        raise ValueError(f"{key!r} must be in radians, between 0 and pi; found {angle:g}")
    return extent / 2 / math.tan(angle / 2)
