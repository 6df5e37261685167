"""A walk over the records of COLMAP's binary files.

pycolmap trusts the counts in a file, so a truncated one can hang it, exhaust memory or load as a
smaller model. The walk rules that out first. Its offsets also let numpy lift the points and
observations out in bulk, where pycolmap would make a Python object of each.
"""

import mmap
import struct
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pycolmap
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_read_u32 = struct.Struct("<I").unpack_from
_read_u64 = struct.Struct("<Q").unpack_from
_POSE_BYTES = 7 * 8
POINT = np.dtype([("id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3)])
_OBSERVATION = np.dtype([("xy", "<f8", 2), ("point", "<u8")])
_NO_POINT = np.iinfo(np.uint64).max


def _end_of_camera(data: mmap.mmap, start: int) -> int:
    model = struct.unpack_from("<i", data, start + 4)[0]
    known = {int(member): member for member in pycolmap.CameraModelId.__members__.values()}
    if model < 0 or model not in known:
        raise ValueError(f"unknown camera model {model}")
    camera = pycolmap.Camera.create_from_model_id(0, known[model], 1.0, 1, 1)
    return start + 24 + 8 * len(camera.params)


def _end_of_rig(data: mmap.mmap, start: int) -> int:
    sensors = _read_u32(data, start + 4)[0]
    end = start + (16 if sensors else 8)
    for _ in range(sensors - 1):
        end += 9 + (_POSE_BYTES if data[end + 8] else 0)
    return end


def _end_of_frame(data: mmap.mmap, start: int) -> int:
    count_at = start + 8 + _POSE_BYTES
    return count_at + 4 + 16 * int(_read_u32(data, count_at)[0])


def _observations_of_image(data: mmap.mmap, start: int) -> tuple[int, int]:
    end_of_name = data.find(b"\0", start + 8 + _POSE_BYTES)
    if end_of_name < 0:
        raise IndexError
    return end_of_name + 9, _read_u64(data, end_of_name + 1)[0]


def _end_of_image(data: mmap.mmap, start: int) -> int:
    first, count = _observations_of_image(data, start)
    return first + _OBSERVATION.itemsize * count


def _end_of_point(data: mmap.mmap, start: int) -> int:
    track_length: int = _read_u64(data, start + 43)[0]
    return start + 51 + 8 * track_length


_END_OF_RECORD: dict[str, Callable[[mmap.mmap, int], int]] = {
    "cameras": _end_of_camera,
    "rigs": _end_of_rig,
    "frames": _end_of_frame,
    "images": _end_of_image,
    "points3D": _end_of_point,
}


@dataclass(frozen=True)
class Records:
    """A whole file, and where each of its records starts."""

    path: Path
    starts: "array[int]"


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def walk(path: Path) -> Records:
    """Check that the file holds exactly the records that it announces."""
    size = path.stat().st_size
    if size < 8:
        raise ValueError(f"{path}: truncated: it has only {size} bytes")
    end_of_record, starts, end = _END_OF_RECORD[path.stem], array("q"), 8
    with _mapped(path) as data:
        count = _read_u64(data)[0]
        try:
            for _ in range(count):
                starts.append(end)
                end = end_of_record(data, end)
                if end > size:
                    raise IndexError
        except (struct.error, IndexError):
            raise ValueError(
                f"{path}: truncated or corrupt: it ends inside record {len(starts)} of {count}"
            ) from None
        except ValueError as error:
            raise ValueError(f"{path}: record {len(starts)}: {error}") from None
    if end != size:
        raise ValueError(f"{path}: corrupt: {size - end} bytes follow its {count} records")
    return Records(path, starts)


def read_points(records: Records) -> NDArray[np.void]:
    """The fields `id`, `xyz` and `rgb` of every point, in order of id."""
    if not records.starts:
        return np.zeros(0, POINT)
    windows = sliding_window_view(np.fromfile(records.path, np.uint8), POINT.itemsize)
    points = windows[np.asarray(records.starts)].view(POINT)[:, 0]
    return np.asarray(points.take(np.argsort(points["id"], kind="stable")))


def read_observations(records: Records) -> Iterator[tuple[int, NDArray[np.uint64]]]:
    """Each image's id, and the ids of the points that it observes."""
    with _mapped(records.path) as data:
        for start in records.starts:
            first, count = _observations_of_image(data, start)
            block = data[first : first + count * _OBSERVATION.itemsize]
            ids = np.frombuffer(block, _OBSERVATION)["point"]
            yield _read_u32(data, start)[0], ids[ids != _NO_POINT]
