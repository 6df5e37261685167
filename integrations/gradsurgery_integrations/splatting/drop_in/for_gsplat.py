"""The drop-in for trainers built on gsplat."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from gradsurgery import ReconciledOptimizer
from gradsurgery_integrations.cameras import AltitudeBalancedSampler, poses_of
from gradsurgery_integrations.splatting.batches import view_batches
from gradsurgery_integrations.splatting.drop_in import base
from gradsurgery_integrations.splatting.exposure.table import Exposure
from gradsurgery_integrations.splatting.strategy import MultiViewStrategy, multi_view


class GsplatDropIn:
    """Our recipe, or the paper's, in a trainer that has one optimizer per tensor and a strategy.

    Pass the strategy through `strategy`. Put the lines from rendering to `backward` in a loop over
    `views`, and pass training renders through `fitted` and all others through `shown`. The trainer
    goes on stepping its own optimizers and schedulers. Optimizers that are not given here, such as
    those of poses or appearance, are left alone.

    The default recipe is `InriaDropIn`'s: the trainer's own view, a gradient of unit length,
    `short_run_boost` and `late_decay` inside `step()`, densification that ends in time, and
    `Exposure`. Where several GPUs each hold some of the Gaussians, each scales its own gradient.

    Args:
        optimizers: The Gaussians' optimizers, by the tensors' names.
        cameras: gsplat's or nerfstudio's training set, or camera-to-world matrices.
        steps: The run's length.
        recipe: "default", or "crossgrad" for the paper's: a near and a far view per step, split at
            the median distance, reconciled by `symmetric`, and nothing else changed.
        exposure: False trains a model that needs no correction, as for a viewer. Pass False too
            with `--app_opt` or a bilateral grid, which do the same job.
        decay_steps: The steps over which the trainer lowers the means' rate a hundredfold, if
            that is not `steps`. It is 30,000 in splatfacto.
        scaler: The trainer's `GradScaler`, if it has one.
        workers: Processes that load the paper's pairs from a training set.
        sampler_options: For the `AltitudeBalancedSampler` of "crossgrad", such as `labels`,
            `ratio` or `seed`.

    Attributes:
        surgery: The `ReconciledOptimizer` of "crossgrad", whose `rule` can be assigned. Else None.
    """

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        cameras: Any,
        steps: int,
        *,
        recipe: str = "default",
        exposure: bool = True,
        decay_steps: int | None = None,
        scaler: Any = None,
        workers: int = 4,
        **sampler_options: Any,
    ) -> None:
        self._cameras, self._scaler, self._workers = cameras, scaler, workers
        self._batches: Iterator[dict[str, Any]] | None = None
        self._exposure: Exposure | None = None
        self.surgery: ReconciledOptimizer | None = None
        if base.is_paper(recipe, sampler_options):
            self.surgery = ReconciledOptimizer(optimizers, scaler=scaler, distributed="sharded")
            self._sampler = AltitudeBalancedSampler(cameras, **base.paper_split(sampler_options))
        else:
            poses = poses_of(cameras)
            self._steps = base.OneViewSteps(optimizers, steps, len(poses), decay_steps or steps)
            if exposure and len(poses) > 1:
                self._exposure = Exposure(poses)

    def strategy(self, strategy: Any) -> MultiViewStrategy:
        """A `multi_view` copy of the trainer's strategy, to use in its place.

        The default recipe starts its refinement after at most a tenth of the run. If that would
        last to the end, it stops it half-way.
        """
        copied = multi_view(strategy)
        if self.surgery is None:
            copied.refine_start_iter = self._steps.densify_from(copied.refine_start_iter)
            span = copied.refine_start_iter, copied.refine_stop_iter
            copied.refine_stop_iter = self._steps.densify_until(*span)
        return copied

    def views(self, step: int, picked: Any) -> Iterator[Any]:
        """Yield this step's views: `picked`, or the paper's pair in its place.

        `picked` is a batch from the training set's loader, and so is each of the pair. If it is
        anything else, such as an index or None, the pair are indices. When the loop ends, `.grad`
        is final.
        """
        if self.surgery is None:
            return self._steps.turn(step, picked, self._scaler)
        if not isinstance(picked, Mapping):
            return base.reconciled_turns(self.surgery, next(self._sampler))
        if self._batches is None:
            loader = DataLoader(self._cameras, num_workers=self._workers)
            self._batches = view_batches(loader, self._sampler)
        return base.reconciled_turns(self.surgery, next(self._batches))

    def fitted(
        self, images: Tensor, photos: Tensor, indices: Any, masks: Tensor | None = None
    ) -> Tensor:
        """Refine these training photos' exposure, and give the renders to take the loss on.

        Images are B x H x W x 3, with B `indices` into the training set, and `masks` B x H x W.
        """
        if self._exposure is None:
            return images
        rows = torch.as_tensor(indices).reshape(-1).tolist()
        _check_batch(images, len(rows), "indices")
        progress, fit = self._steps.progress, self._exposure.fit
        return torch.stack(
            [
                fit(images[i], photos[i], row, progress=progress, mask=_row(masks, i))
                for i, row in enumerate(rows)
            ]
        )

    def shown(self, images: Tensor, camtoworlds: Tensor) -> Tensor:
        """B x H x W x 3 renders, at the exposure of the training cameras near these B."""
        if self._exposure is None:
            return images
        _check_batch(images, len(camtoworlds), "cameras")
        corrections = map(self._exposure.of_view, camtoworlds)
        return torch.stack(list(map(Exposure.apply, images, corrections)))

    def state_dict(self) -> dict[str, Any]:
        """The fitted exposure, for a checkpoint. The paper's draws start over after one."""
        return {} if self._exposure is None else {"exposure": self._exposure.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the exposure from `state_dict`'s result, or from a checkpoint that includes it."""
        if self._exposure is not None and "exposure" in state:
            self._exposure.load_state_dict(state["exposure"])


def _row(masks: Tensor | None, index: int) -> Tensor | None:
    return None if masks is None else masks[index]


def _check_batch(images: Tensor, count: int, of: str) -> None:
    if images.ndim != 4 or len(images) != count:
        raise ValueError(
            f"expected {count} x H x W x 3 images for {count} {of}, found {list(images.shape)}"
        )
