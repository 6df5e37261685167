"""`Seeds`, and the checks and the projection that the ways of seeding share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

_MAX_POINTS = 50_000


class Seeds(NamedTuple):
    """Round Gaussians to start training from."""

    points: Tensor  # (N, 3)
    colors: Tensor  # (N, 3) in 0..1
    sizes: Tensor  # (N,) standard deviations
    opacities: Tensor  # (N,) in 0..1


def sampled_points(points: Tensor) -> Tensor:
    """Enough of the points to show their gaps."""
    if points.shape[1:] != (3,) or not len(points) or not points.isfinite().all():
        raise ValueError(f"points must be finite and P x 3 with P >= 1, got {list(points.shape)}")
    return points[:: math.ceil(len(points) / _MAX_POINTS)]


def check_cameras(viewmats: Tensor, Ks: Tensor) -> None:
    if viewmats.shape[1:] != (4, 4) or Ks.shape != (len(viewmats), 3, 3) or not len(viewmats):
        raise ValueError(
            "viewmats and Ks must be C x 4 x 4 and C x 3 x 3 with C >= 1, "
            f"got {list(viewmats.shape)} and {list(Ks.shape)}"
        )


def checked_images(images: Iterable[Tensor], viewmats: Tensor) -> Iterator[Tensor]:
    """One at a time, on the cameras' device."""
    count = 0
    for count, image in enumerate(images, 1):
        if count > len(viewmats):
            break
        if image.ndim != 3 or image.shape[2] not in (3, 4) or not image.is_floating_point():
            raise ValueError(
                "an image must be H x W x 3 or 4 floats in 0..1, "
                f"got {list(image.shape)} of {image.dtype}"
            )
        yield image.to(viewmats)
    if count != len(viewmats):
        raise ValueError(f"expected one image for each of the {len(viewmats)} cameras")


def in_image(
    points: Tensor, viewmat: Tensor, intrinsics: Tensor, image: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The indices of the points that fall inside the image, their x and y, and their depths."""
    projected = (points @ viewmat[:3, :3].T + viewmat[:3, 3]) @ intrinsics.T
    depths = projected[:, 2]
    pixels = projected[:, :2] / depths[:, None]
    x, y = pixels.unbind(1)
    inside = (depths > 0) & (x >= 0) & (x < image.shape[1]) & (y >= 0) & (y < image.shape[0])
    seen = inside.nonzero()[:, 0]
    return seen, pixels[seen], depths[seen]
