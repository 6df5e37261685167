"""A capture as every format's reader returns it, before any image is opened."""

import json
import posixpath
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsurgery_integrations.scenes.raw.foreign import refuse_stand_in
from gradsurgery_integrations.scenes.raw.lens import Lens

LARGEST_COORDINATE = 1e30  # anything beyond is as good as infinite in float32


@dataclass(frozen=True)
class Fault:
    """Why a view cannot be used: a heading that similar faults share, and this one's cause."""

    kind: str
    error: Exception


@dataclass
class Shot:
    """One camera as its file describes it."""

    name: str
    camera_to_world: NDArray[np.float64]  # 3 x 4, OpenCV axes
    lens: Lens
    source: Path  # the file that holds the pose
    folder: Path
    image: str  # relative to `folder`
    mask: str | None = None  # relative to `folder`
    is_test: bool = False
    depth: float | None = None
    fault: Fault | None = None
    test_set: str | None = None

    @classmethod
    def failed(cls, name: str, folder: Path, image: str, error: Exception) -> "Shot":
        """A record without a usable camera. It keeps its place until the split has been made."""
        lens, fault = Lens(1, 1, 1, 1, 0, 0), Fault("Bad camera", error)
        return cls(name, np.eye(4)[:3], lens, folder, folder, image, fault=fault)


@dataclass
class Cloud:
    """Sparse points, with colours in 0..1."""

    points: NDArray[np.float64] = field(default_factory=lambda: np.zeros((0, 3)))
    colors: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 3), np.float32))
    notes: list[str] = field(default_factory=list)


@dataclass
class RawCapture:
    """The cameras and points in a capture's files."""

    shots: list[Shot]
    cloud: Cloud
    split: str | None = None  # set where the data set names its own test views
    notes: list[str] = field(default_factory=list)
    photo_notes: list[str] = field(default_factory=list)  # of no interest without the photos


def clean_name(name: str) -> str:
    """One spelling for a path however it was saved: forward slashes, composed accents."""
    if not isinstance(name, str) or not name:
        raise ValueError(f"expected an image path, found {name!r}")
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


def is_finite(points: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray((np.abs(points) < LARGEST_COORDINATE).all(axis=1))


def finite_cloud(points: NDArray[Any], colors: NDArray[Any], source: Path | None) -> Cloud:
    kept, notes = is_finite(points), []
    if not kept.all():
        count = f"{(~kept).sum():,} of {len(points):,} points"
        notes.append(f"Left out {count} of {source}: they are not finite.")
        points, colors = points[kept], colors[kept]
    points, colors = points.astype(np.float64, copy=False), colors.astype(np.float32, copy=False)
    return Cloud(points, colors, notes)


def read_json(path: Path) -> Any:
    refuse_stand_in(path)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: truncated or not valid JSON: {error}") from None


def require_object(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError(f"expected an object, found {entry!r:.80}")
    return entry


def numbers(entry: dict[str, Any], key: str, *shapes: tuple[int, ...]) -> NDArray[np.float64]:
    """A JSON object's field as an array of one of the given shapes."""
    value = entry[key]
    try:
        array = np.array(value, dtype=np.float64)
        if array.shape in shapes:
            return array
    except (TypeError, ValueError, OverflowError):
        pass
    expected = " or ".join(" x ".join(map(str, shape)) for shape in shapes)
    raise ValueError(f"{key!r} must be {expected} numbers, found {value!r:.80}")


def number(entry: dict[str, Any], key: str, default: float | None = None) -> float:
    """A JSON object's field as a number; KeyError if it is absent and has no default."""
    value = entry.get(key)
    if value is None:
        if default is None:
            raise KeyError(key)
        return default
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{key!r} must be a number, found {value!r:.80}") from None


def entry_error(path: Path, entry: str, error: Exception) -> ValueError:
    """The error for one bad entry of a JSON list."""
    cause = f"{error} is missing" if isinstance(error, KeyError) else error
    return ValueError(f"{path}: {entry}: {cause}")
