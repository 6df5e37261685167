"""`Exposure`, the table of every training photo's correction."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradsurgery_integrations.cameras import poses_of
from gradsurgery_integrations.cameras.geometry.arrays import Floats
from gradsurgery_integrations.splatting.exposure.borrowing import Borrowing
from gradsurgery_integrations.splatting.exposure.fitting import WHITE, corrected, improvement

STATE_VERSION = 1
_START = 0.02  # of the run: before that, renders differ from the photos by far more than exposure


class Exposure:
    """A gain and an offset for each training photo and channel, which fit themselves.

    They have no optimizer and no gradient, so they stay outside the surgery. Their mean is held at
    no change, so the model itself keeps a typical photo's look. Images are in 0..1, as H x W x 3
    or 3 x H x W, with or without a leading axis of one.

    After the first 2% of the run, each draw of a photo refines its correction by one robust
    least-squares step on block means. Masked, transparent and burnt-out pixels do not bias it.
    Any other camera gets a Gaussian-process estimate from the 16 nearest training cameras, by
    position and direction. How much it borrows depends on how well the training photos predict one
    another, so little is borrowed where exposure is unrelated to pose.

    Vignetting, tone curves and moving shadows are not modelled, and the brightness of a whole
    regime is only weakly determined. Each process keeps its own table.

    Args:
        cameras: The training cameras: camera-to-world matrices, or anything that `poses_of` takes.
    """

    def __init__(self, cameras: Any) -> None:
        self._poses = _checked_poses(poses_of(cameras))
        if len(self._poses) < 2:
            raise ValueError(f"at least two cameras are needed, found {len(self._poses)}")
        self._table = torch.zeros(len(self._poses), 2, 3, dtype=torch.float32)
        self._borrowing: Borrowing | None = None

    def fit(
        self,
        image: Tensor,
        photo: Tensor,
        index: int,
        *,
        progress: float,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Refine training photo `index`'s correction, and return the render to take the loss on.

        `progress` is the share of the run that is done. `mask` is 0 at the pixels to leave out.
        """
        if not 0 <= progress <= 1:
            raise ValueError(f"progress must be the share of the run, 0 to 1, got {progress}")
        pixels, seen = _channels_last(image), _channels_last(photo)
        if seen.shape != pixels.shape or (mask is not None and mask.numel() != seen.numel() // 3):
            shapes = [list(each.shape) for each in (image, photo, mask) if each is not None]
            raise ValueError(f"the render, photo and mask must be of one size, got {shapes}")
        self._table = self._table.to(image.device)
        correction = self.of_photo(index)
        if progress < _START:
            return image
        mask = None if mask is None else mask.reshape(seen.shape[:2])
        self._table[int(index)] += improvement(correction, pixels, seen, mask)
        self._borrowing = None
        exposed = corrected(pixels, self.of_photo(index))
        excess = (exposed - 1).relu() * (seen > WHITE)
        return _shaped_as(image, exposed - excess)

    def of_photo(self, index: int) -> Tensor:
        """A training photo's correction: its log gains and its offsets, as 2 x 3."""
        if not 0 <= index < len(self._table):
            raise ValueError(f"index must be a training photo's, 0 to {len(self._table) - 1}")
        return self._table[int(index)] - self._table.mean(dim=0)

    def entry(self, index: int) -> Tensor:
        """A copy of what `fit` changes for a training photo, for other processes to take over."""
        return self._table[int(index)].clone()

    def set_entry(self, index: int, entry: Tensor) -> None:
        """The inverse of `entry`."""
        self._table[int(index)], self._borrowing = entry, None

    def of_view(self, camera: Any) -> Tensor:
        """The correction for any camera, predicted from the training cameras near it."""
        (pose,) = _checked_poses(poses_of([camera]))
        if self._borrowing is None:
            centred = self._table - self._table.mean(dim=0)
            self._borrowing = Borrowing(self._poses, centred.cpu().double().numpy())
        return self._table.new_tensor(self._borrowing.correction_at(pose))

    @staticmethod
    def apply(image: Tensor, correction: Tensor) -> Tensor:
        """`image` under a correction from `of_photo` or `of_view`. It may leave 0..1."""
        return _shaped_as(image, corrected(_channels_last(image), correction))

    def state_dict(self) -> dict[str, Any]:
        """A copy of every photo's correction, to save with a checkpoint."""
        return {"version": STATE_VERSION, "table": self._table.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load what `state_dict` gave. A state for another number of cameras is refused."""
        if state.get("version") != STATE_VERSION or "table" not in state:
            raise ValueError(
                f"expected an exposure state of version {STATE_VERSION}, "
                f"found version {state.get('version')}"
            )
        if state["table"].shape != self._table.shape:
            raise ValueError(
                f"the state is for {len(state['table'])} cameras, and there are {len(self._table)}"
            )
        self._table, self._borrowing = state["table"].to(self._table, copy=True), None


def _checked_poses(poses: Floats) -> Floats:
    if poses.shape[1:] not in ((4, 4), (3, 4)) or not np.isfinite(poses).all():
        raise ValueError(
            f"expected finite 4 x 4 or 3 x 4 camera-to-world matrices, found {poses.shape[1:]}"
        )
    return poses[:, :3]


def _channels_last(image: Tensor) -> Tensor:
    single = image.squeeze(0) if image.ndim == 4 else image
    if single.ndim != 3 or 3 not in single.shape[::2] or not image.is_floating_point():
        raise ValueError(
            "an image must be H x W x 3 or 3 x H x W floats in 0..1, "
            f"got {list(image.shape)} of {image.dtype}"
        )
    return single if single.shape[2] == 3 else single.permute(1, 2, 0)


def _shaped_as(image: Tensor, pixels: Tensor) -> Tensor:
    return (pixels if image.shape[-1] == 3 else pixels.permute(2, 0, 1)).reshape(image.shape)
