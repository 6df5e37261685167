"""Short digests that tell whether a scene's data has changed."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsurgery_integrations.scenes.photos import PhotoSource
from gradsurgery_integrations.scenes.raw.lens import Lens


def fingerprint(*arrays: NDArray[Any]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:12]


def source_fingerprints(sources: Sequence[PhotoSource]) -> dict[str, str]:
    """One each for the lenses, the photos and the masks. Files count by content alone."""
    with ThreadPoolExecutor(4) as pool:
        photos = list(pool.map(_digest, [source.image.path for source in sources]))
        masks = list(pool.map(_digest, [source.mask and source.mask.path for source in sources]))
    return {
        "intrinsics": fingerprint(*(_numbers(source.lens) for source in sources)),
        "photos": fingerprint(np.array(photos)),
        "masks": fingerprint(np.array(masks)),
    }


def _numbers(lens: Lens) -> NDArray[np.float32]:
    """The same for two camera models that describe one pinhole."""
    distortion = (*lens.distortion, lens.radial8, lens.is_fisheye) if lens.is_distorted else ()
    return np.array([lens.width, lens.height, *lens.matrix().flat, *distortion], np.float32)


def _digest(path: str | None) -> str:
    digest = hashlib.sha256()
    if path is not None:
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
