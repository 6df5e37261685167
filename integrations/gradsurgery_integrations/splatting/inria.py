"""Several views per step in Inria's 3DGS trainer and its descendants (Scaffold-GS, Pixel-GS)."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradsurgery_integrations.cameras import AltitudeBalancedSampler


class KeptViews:
    """The renders of one step, kept for the code that follows the loop over its views."""

    def __init__(self) -> None:
        self._kept: list[dict[str, Any]] = []

    def keep(self, rendered: Mapping[str, Any], **more: Any) -> None:
        """Keep what `render` returned for one view, and anything else that is per view."""
        self._kept.append({**rendered, **more})

    def each(self, *keys: str) -> list[tuple[Any, ...]]:
        """One tuple of these entries per kept view, for the densification statistics."""
        if not self._kept:
            raise RuntimeError("this step has no views: call keep() once per view, after render()")
        for view in self._kept:
            missing = [key for key in keys if key not in view]
            if missing:
                raise ValueError(f"{missing} not among what was kept: {list(view)}")
        return [tuple(view[key] for key in keys) for view in self._kept]

    def visible(self) -> Tensor:
        """Which Gaussians any view of this step saw: the mask for `SparseGaussianAdam.step`."""
        masks = [radii > 0 for (radii,) in self.each("radii")]
        sizes = {len(mask) for mask in masks}
        if len(sizes) > 1:
            raise ValueError(
                f"the views rendered different sets of Gaussians, of sizes {sorted(sizes)}, so "
                "their radii do not line up; combine the masks that selected them instead"
            )
        return torch.stack(masks).any(0)


class StepViews(KeptViews):
    """Each step's cameras, and their renders, kept for the code that follows the loop.

    For a loop of your own; `InriaDropIn` is the short way. Call `keep(render_pkg, **more)` once per
    view. Then `each(*keys)` gives one tuple per view, and `visible()` what any of them saw.

    Args:
        cameras: The list from `scene.getTrainCameras()`.
        sampler_options: Passed to `AltitudeBalancedSampler`, such as `points` or `labels`.
    """

    def __init__(self, cameras: Sequence[Any], **sampler_options: Any) -> None:
        super().__init__()
        self._cameras = list(cameras)  # a copy: these trainers pop from their lists
        self.sampler = AltitudeBalancedSampler(self._cameras, **sampler_options)

    def draw(self) -> dict[str, Any]:
        """Begin a step: `{group name: camera}`, for `ReconciledOptimizer.grouped`."""
        self._kept = []
        return {name: self._cameras[index] for name, index in next(self.sampler).items()}


def current_optimizer(gaussians: Any) -> Mapping[str, Optimizer]:
    """`gaussians.optimizer` for `ReconciledOptimizer`, looked up anew on every step.

    `restore` and `training_setup` build a new optimizer over new tensors. A wrapper that held the
    old one would no longer see any gradient.
    """
    if not isinstance(getattr(gaussians, "optimizer", None), Optimizer):
        raise ValueError("the model has no optimizer yet: call training_setup() first")
    return _CurrentOptimizer(gaussians)


class _CurrentOptimizer(Mapping[str, Optimizer]):
    """A mapping whose one value is the model's optimizer of the moment."""

    def __init__(self, gaussians: Any) -> None:
        self._gaussians = gaussians

    def __getitem__(self, key: str) -> Optimizer:
        optimizer: Optimizer = {"gaussians": self._gaussians.optimizer}[key]
        return optimizer

    def __iter__(self) -> Iterator[str]:
        yield "gaussians"

    def __len__(self) -> int:
        return 1
