"""The calibration fields of a `transforms.json` frame, in the spellings that tools use."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from gradsurgery_integrations.scenes.raw.capture import number, numbers
from gradsurgery_integrations.scenes.raw.lens import Lens, is_panorama

Fields = dict[str, Any]

_COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")  # the order of `distortion_params`
_PERSPECTIVE = (
    "SIMPLE_PINHOLE", "PINHOLE", "PERSPECTIVE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV",
)  # fmt: skip
_FISHEYE = ("OPENCV_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "FISHEYE")
_UNSUPPORTED = ("orthographic", "ftheta_p0")  # instant-ngp's other lenses
_NOMINAL_SIZE = (1000.0, 1000.0)
_SHORTEST_FOCAL_LENGTH = 0.2  # in image widths; a smaller value is not in pixels
# Each field's other spellings, in lower case and without underscores.
_SPELLINGS = {
    "w": "width imagewidth",
    "h": "height imageheight",
    "cx": "",
    "cy": "",
    "camera_model": "cameratype projectiontype",
    "fl_x": "",
    "fl_y": "",
    "camera_angle_x": "",
    "camera_angle_y": "",
    "x_fov": "",
    "y_fov": "",
    "fov_x": "hfov",
    "fov_y": "vfov",
    "fx": "focalx focallengthx focal focallength fl f",
    "fy": "focaly focallengthy",
    "intrinsic_matrix": "k intrinsics intrinsic intrinsicsmatrix cameramatrix",
    "sensor_width": "",
    "latlong": "equirectangular isequirectangular panorama ispanorama spherical",
}
_STANDARD = {
    spelling: key
    for key, others in _SPELLINGS.items()
    for spelling in (key.replace("_", ""), *others.split())
}
_FOCAL_X = ("fl_x", "camera_angle_x", "x_fov", "fx", "fov_x", "intrinsic_matrix")
_FOCAL_Y = ("fl_y", "camera_angle_y", "y_fov", "fy", "fov_y", "intrinsic_matrix")


def standard_fields(entry: Fields) -> Fields:
    """The entry under one spelling of each key. Where it has several, the usual one counts."""
    given = {key: value for key, value in entry.items() if value is not None}
    return {_standard(key): value for key, value in given.items()} | given


@lru_cache(maxsize=1024)
def _standard(key: str) -> str:
    return _STANDARD.get(key.lower().replace("_", ""), key)


def read_lens(
    shared: Fields, own: Fields, photo_size: Callable[[], tuple[int, int] | None]
) -> Lens:
    """The lens of a frame, whose `own` fields come before those that all frames share."""
    fields = shared | own
    size = (number(fields, "w"), number(fields, "h")) if {"w", "h"} <= fields.keys() else None
    size = size or photo_size()  # without one the pose is still usable
    width, height = size or _NOMINAL_SIZE
    model = str(fields.get("camera_model") or "OPENCV").upper()
    if fields.get("latlong") or is_panorama(model):
        return Lens.panorama(width, height)
    for key in _UNSUPPORTED:
        if fields.get(key) not in (None, False) or (key == "ftheta_p0" and key in fields):
            raise ValueError(f"{key!r} describes a lens that is not supported")
    focal_fields = fields
    if own.keys() & _FOCAL_X or (own.keys() & _FOCAL_Y and "fl_y" not in own):
        # The frame's focal length counts, however each is spelled.
        focal_fields = own | {key: fields[key] for key in ("sensor_width",) if key in fields}
    focal = _focal_lengths(focal_fields, width, height, is_size_known=size is not None)
    centre = [width / 2, height / 2]
    if "intrinsic_matrix" in fields and not fields.keys() & {"fl_x", "camera_angle_x"}:
        centre = _matrix(fields)[2::3][:2]
    centre = [number(fields, key, value) for key, value in zip(("cx", "cy"), centre, strict=True)]
    pinhole = (width, height, focal[0], focal[-1], centre[0], centre[1])

    if "distortion_params" in fields:
        k1, k2, k3, k4, p1, p2 = numbers(fields, "distortion_params", (6,)).tolist()
    else:
        k1, k2, k3, k4, p1, p2 = (number(fields, key, 0.0) for key in _COEFFICIENTS)
    if model in _FISHEYE or fields.get("is_fisheye"):
        return Lens(*pinhole, "OPENCV_FISHEYE", (k1, k2, k3, k4))
    if model == "FULL_OPENCV":
        k5, k6 = number(fields, "k5", 0.0), number(fields, "k6", 0.0)
        return Lens(*pinhole, "FULL_OPENCV", (k1, k2, p1, p2, k3, k4, k5, k6))
    if model in _PERSPECTIVE:
        return Lens(*pinhole, "FULL_OPENCV", (k1, k2, p1, p2, k3, 0, 0, 0), radial8=k4)
    known = ", ".join((*_PERSPECTIVE, *_FISHEYE))
    raise ValueError(f"unknown camera_model {model!r}; expected one of {known}")


def _focal_lengths(fields: Fields, width: float, height: float, is_size_known: bool) -> list[float]:
    """In pixels: along x and y, or one for both."""
    x, y = (next((key for key in keys if key in fields), None) for keys in (_FOCAL_X, _FOCAL_Y))
    if x in ("fl_x", "fx") and y not in ("fl_y", "fy"):
        y = None  # an angle beside a length is a rounded copy of it: the pixels are square
    if not (x or y):
        raise ValueError("no focal length: expected 'fl_x', 'fx', 'camera_angle_x' or 'x_fov'")
    lengths = []
    for axis, (key, extent) in enumerate(((x, width), (y, height))):
        if key in ("fl_x", "fl_y"):
            lengths.append(number(fields, key))
        elif key in ("fx", "fy", "intrinsic_matrix"):
            length = _matrix(fields)[4 * axis] if key == "intrinsic_matrix" else number(fields, key)
            if is_size_known and length < _SHORTEST_FOCAL_LENGTH * width:
                if not number(fields, "sensor_width", 0.0) > 0:
                    raise ValueError(
                        f"a focal length of {length:g} is too short to be in pixels: give 'fl_x' "
                        "in pixels, or 'sensor_width' in the same unit"
                    )
                length *= width / number(fields, "sensor_width")
            lengths.append(length)
        elif key:
            lengths.append(extent / 2 / math.tan(_radians(fields, key) / 2))
    return lengths


def _matrix(fields: Fields) -> list[float]:
    """The nine numbers of the intrinsic matrix, by rows."""
    matrix = numbers(fields, "intrinsic_matrix", (3, 3), (4, 4), (9,))
    matrix = matrix.reshape(3, 3) if matrix.ndim == 1 else matrix[:3, :3]
    return list((matrix.T if matrix[2, :2].any() else matrix).ravel().tolist())


def _radians(fields: Fields, key: str) -> float:
    angle = number(fields, key)
    # `fov_x` comes in either unit, and no scene is taken through a lens of three degrees.
    in_degrees = key.endswith("_fov") or (key.startswith("fov_") and angle > math.pi)
    if not 0 < angle < (180 if in_degrees else math.pi):
        unit = "degrees, between 0 and 180" if in_degrees else "radians, between 0 and pi"
        raise ValueError(f"{key!r} must be in {unit}; found {angle:g}")
    return math.radians(angle) if in_degrees else angle
