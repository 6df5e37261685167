"""A loaded capture: pinhole views, sparse points and photos on demand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gradsurgery_integrations.scenes.photos import Photo, PhotoSource
from gradsurgery_integrations.scenes.store import PhotoStore


@dataclass(frozen=True, eq=False)
class View:
    """One undistorted pinhole camera. The centre of the top-left pixel is (0.5, 0.5)."""

    name: str
    camera_to_world: NDArray[np.float64]
    """4 x 4, in OpenCV axes: x right, y down, z forward."""
    intrinsics: NDArray[np.float64]
    """3 x 3, for an image of `width` by `height`."""
    width: int
    height: int
    is_test: bool = False
    depth: float | None = None
    """Median depth of the sparse points that the view observes."""
    test_set: str | None = None
    """Where a benchmark reports its test views in parts, this one's: `aerial`, `raised`, ..."""


@dataclass(frozen=True, eq=False, repr=False)
class Scene:
    """Views sorted by name, and `P x 3` points with colours in 0..1. `P` may be 0."""

    views: Sequence[View]
    points: NDArray[np.float32]
    colors: NDArray[np.float32]
    split: str = ""
    """How the test views were chosen, in words."""
    origin: NDArray[np.float64] = field(default_factory=lambda: np.zeros(3))
    """Add this to a position to get the files' coordinates. Zero unless the cameras lie over
    1,000 scene radii from the origin, as georeferenced ones do, which float32 cannot resolve."""
    photos: PhotoStore | None = None
    notes: Sequence[str] = ()
    """What a user should be told, a line each: records left out, unused masks, and so on."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The views that could not be used, each with the cause."""

    @property
    def poses(self) -> NDArray[np.float64]:
        """`N x 4 x 4` camera-to-world matrices."""
        return np.array([view.camera_to_world for view in self.views])

    @property
    def depths(self) -> NDArray[np.float64] | None:
        """Each view's `depth`, NaN where it has none; None if no view has one."""
        depths = np.array([view.depth for view in self.views], dtype=np.float64)
        return None if np.isnan(depths).all() else depths

    @property
    def train_indices(self) -> list[int]:
        """The positions in `views` of the training views."""
        return [index for index, view in enumerate(self.views) if not view.is_test]

    @property
    def test_indices(self) -> list[int]:
        """The positions in `views` of the held-out views."""
        return [index for index, view in enumerate(self.views) if view.is_test]

    @property
    def sources(self) -> Sequence[PhotoSource]:
        """The files and the lens of each view's photo."""
        return self._store().sources

    def photo(self, index: int) -> Photo:
        """The picture of `views[index]`, in tensors that the caller may change."""
        return self._store()[index]

    def _store(self) -> PhotoStore:
        if self.photos is None:
            raise ValueError("this scene has no photos: load it with with_images=True")
        return self.photos

    def __repr__(self) -> str:
        return (
            f"Scene({len(self.train_indices)} training views, "
            f"{len(self.test_indices)} test views, {len(self.points)} points)"
        )
