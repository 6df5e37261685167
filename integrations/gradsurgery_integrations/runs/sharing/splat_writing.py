"""A model as one PLY or SPZ file."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch

from gradsurgery_integrations.runs.sharing.encoding import Splats, encode_ply, encode_spz
from gradsurgery_integrations.runs.sharing.placement import place
from gradsurgery_integrations.runs.sharing.similarity import transformed
from gradsurgery_integrations.runs.storage import atomic
from gradsurgery_integrations.training.backbones.camera import Array, Frame
from gradsurgery_integrations.training.backbones.protocol import Backbone
from gradsurgery_integrations.training.capture import Capture

# Each format's encoder, and its axes: viewers take an SPZ to have y up, and a PLY y down.
_FORMATS = {".ply": (encode_ply, np.diag([1, -1, -1, 1])), ".spz": (encode_spz, np.eye(4))}


def write_splats(
    model: Backbone, capture: Capture, path: Path, *, upright: bool, sky: bool
) -> tuple[int, Array]:
    """Returns the number of Gaussians written, and the 4 x 4 matrix from the scene to the file."""
    encode, axes = _FORMATS[path.suffix.lower()]
    splats, matrix = _in_scene(model.export(), capture.frame), np.eye(4)
    if upright or not sky:
        placement = place(splats["means"].numpy(), capture)
        if not sky:
            subject = torch.from_numpy(placement.subject)
            splats = {name: value[subject] for name, value in splats.items()}
        if upright:
            matrix = axes @ placement.matrix
            splats = transformed(splats, matrix)
    content = encode(splats, antialiased=model.setup.recipe.antialiased)
    with atomic(path) as file:
        file.write(content)
    return len(splats["means"]), matrix


def _in_scene(splats: Splats, frame: Frame) -> Splats:
    """The finite Gaussians, on the CPU and in the scene's coordinates."""
    finite = [value[..., None].flatten(1).isfinite().all(dim=1) for value in splats.values()]
    kept = torch.stack(finite).all(dim=0)
    if not kept.any():
        raise ValueError("the model has no visible Gaussian to write")
    matrix = np.diag([*[frame.radius] * 3, 1.0])
    matrix[:3, 3] = frame.centre
    return transformed({name: value[kept].cpu() for name, value in splats.items()}, matrix)
