"""The drop-in for Inria's 3DGS trainer and its descendants."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from gradsurgery import ReconciledOptimizer
from gradsurgery_integrations.splatting.drop_in import base
from gradsurgery_integrations.splatting.drop_in.inria_exposure import (
    CameraExposure,
    Render,
    saving_exposure,
)
from gradsurgery_integrations.splatting.inria import KeptViews, StepViews, current_optimizer

_PER_IMAGE_GROUPS = ("embedding_appearance",)  # Scaffold-GS's
# When densification starts and ends, in Inria's options and in Scaffold-GS's.
_DENSIFICATION = (("densify_from_iter", "densify_until_iter"), ("update_from", "update_until"))


class InriaDropIn:
    """Our recipe, or the paper's, in a `train.py` of Inria's family.

    Build it after `training_setup`. Put the lines from `render` to `backward` in a loop over
    `views`, and render through `render`. The trainer goes on stepping, densifying and saving
    through its own optimizer, and `restore` may rebuild that.

    The default recipe trains on the camera that the trainer picked, and:

    - scales its gradient to unit length. Densification statistics are left as they are.
    - multiplies the rates by `short_run_boost` and `late_decay`. The positions' boost rises only
      as far as the repo's own decay has got. All this holds inside `optimizer.step()` alone, so the
      repo's schedule and checkpoints keep their stock rates.
    - lowers `opt.densify_until_iter` if densification would last to the end of the run, to
      half-way between its start and that end.
    - fits each photo's `Exposure`, outside its `alpha_mask`'s zeros. Other views get an estimate
      from the training cameras near them. The fit travels in the optimizer's checkpoint, and
      `scene.save` writes it beside the PLY, for `with_saved_exposure`. Inria's own
      `--train_test_exp` takes its place.

    Args:
        scene: The `Scene`, whose `gaussians` have their optimizer.
        render: The repo's function. It takes the camera first and gives a dict with "render".
        opt: The optimization options, for `iterations` and the schedules.
        recipe: "default", or "crossgrad" for the paper's: a near and a far view per iteration,
            split at the median distance, reconciled by `symmetric`, and nothing else changed.
        exposure: False trains a model that needs no correction, as for a viewer.
        sampler_options: For the `AltitudeBalancedSampler` of "crossgrad", such as `labels`,
            `ratio` or `seed`. Its draws start over after a restore.

    Attributes:
        surgery: The `ReconciledOptimizer` of "crossgrad", whose `rule` can be assigned. Else None.
    """

    def __init__(
        self,
        scene: Any,
        render: Render,
        opt: Any,
        *,
        recipe: str = "default",
        exposure: bool = True,
        **sampler_options: Any,
    ) -> None:
        cameras, optimizers = scene.getTrainCameras(), current_optimizer(scene.gaussians)
        self._gaussians, self._render = scene.gaussians, render
        self._in_turn = False
        self._exposure: CameraExposure | None = None
        self.surgery: ReconciledOptimizer | None = None
        if base.is_paper(recipe, sampler_options):
            names = [group.get("name") for group in scene.gaussians.optimizer.param_groups]
            per_image = [name for name in _PER_IMAGE_GROUPS if name in names]
            self.surgery = ReconciledOptimizer(optimizers, exclude=per_image)
            self._pairs = StepViews(cameras, **base.paper_split(sampler_options))
        else:
            decay_steps = getattr(opt, "position_lr_max_steps", opt.iterations)
            self._steps = base.OneViewSteps(optimizers, opt.iterations, len(cameras), decay_steps)
            for start, end in _DENSIFICATION:
                if hasattr(opt, end):
                    until = self._steps.densify_until(getattr(opt, start, 0), getattr(opt, end))
                    setattr(opt, end, until)
            if exposure and len(cameras) > 1:
                self._exposure = CameraExposure.of_cameras(cameras)
        self._kept = KeptViews()
        scene.save = saving_exposure(scene, self._exposure)

    def views(self, iteration: int, picked: Any) -> Iterator[Any]:
        """Yield this iteration's cameras: `picked`, or the paper's pair in its place.

        When the loop ends, `.grad` is final.
        """
        self._kept = KeptViews()
        if self.surgery is None:
            turns = self._steps.turn(iteration, picked)
        else:
            turns = base.reconciled_turns(self.surgery, self._pairs.draw())
        if self._exposure is not None:
            self._exposure.take_from(self._gaussians.optimizer)
        self._in_turn = True
        try:
            yield from turns
        finally:
            self._in_turn = False
        if self._exposure is not None:
            self._exposure.leave_in(self._gaussians.optimizer)

    def render(self, camera: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        """The repo's `render`, with the image at `camera`'s exposure.

        Inside the loop over `views` it also refines that exposure, and keeps the outputs and the
        keyword arguments for `each`. Render any further views there with the repo's own function.
        """
        rendered = self._render(camera, *arguments, **options)
        if self._in_turn:
            self._kept.keep({**options, **rendered})
        if self._exposure is None or options.get("use_trained_exp"):
            return rendered
        if self._in_turn:
            image = self._exposure.fitted(rendered["render"], camera, self._steps.progress)
        else:
            image = self._exposure.shown(rendered["render"], camera)
        return {**rendered, "render": image}

    def each(self, *keys: str) -> list[tuple[Any, ...]]:
        """These outputs of `render`, as one tuple per view, for the densification statistics."""
        return self._kept.each(*keys)

    def visible(self) -> Tensor:
        """Which Gaussians any view of this iteration saw: the mask for sparse Adam."""
        return self._kept.visible()
