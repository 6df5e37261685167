"""`Exposure` for the Inria family's cameras, checkpoints and output folders."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable, Dict

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from gradsurgery_integrations.cameras import poses_of
from gradsurgery_integrations.cameras.geometry.arrays import Floats
from gradsurgery_integrations.splatting.exposure.table import Exposure

Render = Callable[..., Dict[str, Any]]
_FILE = "photo_exposure.json"  # not a pickle, which torch 1.12 cannot load without running code
_KEY = "gradsurgery_exposure"


def with_saved_exposure(render: Render, model_path: str | Path, iteration: int = -1) -> Render:
    """The repo's `render`, at the exposure that `InriaDropIn` saved beside a PLY: for `render.py`.

    A training camera gets its own photo's exposure, and any other an estimate from those near it.
    A model that was trained without exposure is rendered as it is.

    Args:
        render: The repo's function.
        model_path: The training's output folder.
        iteration: Which of the saved models. By default the last.
    """
    saved = sorted(Path(model_path).glob("point_cloud/iteration_*"), key=_iteration_of)
    chosen = [folder for folder in saved if iteration in (-1, _iteration_of(folder))]
    if not chosen:
        wanted = "" if iteration == -1 else f" of iteration {iteration}"
        raise FileNotFoundError(f"{model_path} holds no saved model{wanted} under point_cloud")
    if not (chosen[-1] / _FILE).exists():
        return render
    exposure = CameraExposure.read(chosen[-1] / _FILE)

    def exposed(camera: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        rendered = render(camera, *arguments, **options)
        return {**rendered, "render": exposure.shown(rendered["render"], camera)}

    return exposed


def saving_exposure(scene: Any, exposure: CameraExposure | None) -> Callable[..., None]:
    """`scene.save`, which also writes the exposure, or removes that of a model it overwrites."""
    stock_save = scene.save

    def save(iteration: int, *arguments: Any, **options: Any) -> None:
        stock_save(iteration, *arguments, **options)
        file = Path(scene.model_path, "point_cloud", f"iteration_{iteration}", _FILE)
        if exposure is not None:
            file.parent.mkdir(parents=True, exist_ok=True)
            exposure.write(file)
        elif file.exists():
            file.unlink()

    return save


def _iteration_of(folder: Path) -> int:
    number = folder.name.rpartition("_")[2]
    return int(number) if number.isdigit() else -2


class CameraExposure:
    """Knows the training cameras by identity or by pose, as their order differs between runs."""

    def __init__(self, poses: Floats, cameras: Sequence[Any] = ()) -> None:
        self._poses, self._exposure = poses, Exposure(poses)
        self._rows = {id(camera): (row, camera) for row, camera in enumerate(cameras)}
        self._optimizer: Optimizer | None = None

    @classmethod
    def of_cameras(cls, cameras: Sequence[Any]) -> CameraExposure:
        by_name = sorted(cameras, key=lambda camera: str(getattr(camera, "image_name", "")))
        return cls(poses_of(by_name), by_name)

    def fitted(self, image: Tensor, camera: Any, progress: float) -> Tensor:
        row, mask = self._row_of(camera), getattr(camera, "alpha_mask", None)
        if row is None:
            return image
        photo = camera.original_image[:3].to(image.device)
        return self._exposure.fit(image, photo, row, progress=progress, mask=mask)

    def shown(self, image: Tensor, camera: Any) -> Tensor:
        row, exposure = self._row_of(camera), self._exposure
        correction = exposure.of_view(camera) if row is None else exposure.of_photo(row)
        return exposure.apply(image, correction).clamp(0, 1)

    def leave_in(self, optimizer: Optimizer) -> None:
        """A group's entries are in the optimizer's `state_dict`, and so in the checkpoint."""
        optimizer.param_groups[0][_KEY] = self._exposure.state_dict()

    def take_from(self, optimizer: Optimizer) -> None:
        if optimizer is not self._optimizer and _KEY in optimizer.param_groups[0]:
            self._exposure.load_state_dict(optimizer.param_groups[0][_KEY])
        self._optimizer = optimizer

    def write(self, file: Path) -> None:
        state = self._exposure.state_dict()
        state.update(table=state["table"].tolist(), poses=self._poses.tolist())
        file.write_text(json.dumps(state), encoding="utf-8")

    @classmethod
    def read(cls, file: Path) -> CameraExposure:
        try:
            state = json.loads(file.read_bytes())
            found = cls(np.array(state["poses"]))
            found._exposure.load_state_dict({**state, "table": torch.tensor(state["table"])})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{file} is damaged or of another version: {error}") from error
        return found

    def _row_of(self, camera: Any) -> int | None:
        if id(camera) in self._rows:
            return self._rows[id(camera)][0]
        same = np.isclose(self._poses, poses_of([camera]), atol=1e-6).all(axis=(1, 2))
        return int(same.argmax()) if same.any() else None
