"""SIFT features and matches of a set of photos, in a COLMAP database."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pycolmap
import torch
from numpy.typing import NDArray
from PIL import Image

from gradsurgery_integrations.scenes.photos import PhotoSource, decode
from gradsurgery_integrations.scenes.sfm.progress import Tracker

_LONGEST_SIDE = 1600
_MOST_FEATURES = 4096
_FAINT_CONTRAST = 0.002  # under a third of COLMAP's threshold
_MOST_EXTRACTORS = 6  # each takes about half a gigabyte
_PHOTOS_PER_BATCH = 24
_PAIRS_PER_BATCH = 300


def at_working_size(source: PhotoSource) -> PhotoSource:
    """The same whatever size training uses."""
    size = source.image.size
    lens = source.lens.resized(size).reduced(max(1, max(size) / _LONGEST_SIDE))
    return replace(source, lens=lens)


class Features:
    """A database in `folder`, in which photo `i` has the image id `i + 1`.

    pycolmap works on copies, so that it sees what training will: any format, turned, masked and
    undistorted alike.
    """

    def __init__(self, folder: Path, progress: Tracker) -> None:
        self.database, self.images = folder / "database.db", folder / "images"
        self._masks, self._pairs = folder / "masks", folder / "pairs.txt"
        self._progress, self._threads = progress, torch.get_num_threads()

    def extract(
        self,
        sources: Sequence[PhotoSource],
        cameras: Sequence[pycolmap.Camera],
        *,
        faint: bool = False,
    ) -> None:
        """`cameras` has one for each photo. Those with the same `camera_id` are one."""
        self._register(cameras)
        self.images.mkdir()
        self._masks.mkdir()
        threads = min(self._threads, _MOST_EXTRACTORS)
        options = pycolmap.FeatureExtractionOptions(num_threads=threads)
        options.sift.max_num_features = _MOST_FEATURES
        if faint:
            options.sift.peak_threshold = _FAINT_CONTRAST
        reader = pycolmap.ImageReaderOptions(mask_path=self._masks)
        with (
            self._progress("Finding features", len(sources), "photos") as report,
            ThreadPoolExecutor(threads) as pool,
        ):
            for start in range(0, len(sources), _PHOTOS_PER_BATCH):
                batch = range(len(sources))[start : start + _PHOTOS_PER_BATCH]
                names = list(pool.map(lambda index: self._copy(index, sources[index]), batch))
                pycolmap.extract_features(
                    self.database,
                    self.images,
                    names,
                    reader_options=reader,
                    extraction_options=options,
                )
                report(batch.stop)

    def descriptors(self, indices: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        with pycolmap.Database.open(self.database) as database:
            for index in indices:
                yield np.array(database.read_descriptors(index + 1).data).reshape(-1, 128)

    def match(self, pairs: Sequence[tuple[int, int]]) -> None:
        matching = pycolmap.FeatureMatchingOptions(num_threads=self._threads)
        pairing = pycolmap.ImportedPairingOptions(match_list_path=self._pairs)
        verification = pycolmap.TwoViewGeometryOptions()
        verification.ransac.random_seed = 0
        with self._progress("Matching", len(pairs), "pairs") as report:
            for start in range(0, len(pairs), _PAIRS_PER_BATCH):
                batch = pairs[start : start + _PAIRS_PER_BATCH]
                self._pairs.write_text(
                    "".join(f"{copy_name(a)} {copy_name(b)}\n" for a, b in batch)
                )
                pycolmap.match_image_pairs(self.database, matching, pairing, verification)
                report(start + len(batch))

    def _register(self, cameras: Sequence[pycolmap.Camera]) -> None:
        with pycolmap.Database.open(self.database) as database:
            for camera in {camera.camera_id: camera for camera in cameras}.values():
                database.write_camera(camera, use_camera_id=True)
                rig = pycolmap.Rig(rig_id=camera.camera_id)
                rig.add_ref_sensor(camera.sensor_id)
                database.write_rig(rig, use_rig_id=True)
            for index, camera in enumerate(cameras):
                image = blank_image(index, camera)
                database.write_image(image, use_image_id=True)
                frame = pycolmap.Frame(frame_id=image.image_id, rig_id=camera.camera_id)
                frame.add_data_id(image.data_id)
                database.write_frame(frame, use_frame_id=True)

    def _copy(self, index: int, source: PhotoSource) -> str:
        pixels, mask = decode(source)
        keep = torch.ones(pixels.shape[:2], dtype=torch.bool) if mask is None else mask
        if pixels.shape[2] == 4:
            keep &= pixels[..., 3] > 127
        name = copy_name(index)
        Image.fromarray(pixels[..., :3].numpy()).save(self.images / name, quality=98)
        Image.fromarray(keep.numpy() * np.uint8(255)).save(self._masks / f"{name}.png")
        return name


def copy_name(index: int) -> str:
    return f"{index:06d}.jpg"


def blank_image(index: int, camera: pycolmap.Camera) -> pycolmap.Image:
    return pycolmap.Image(name=copy_name(index), camera_id=camera.camera_id, image_id=index + 1)
