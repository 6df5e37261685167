"""A capture as a place to move a camera through."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gradsurgery_integrations.cameras.geometry.arrays import Floats
from gradsurgery_integrations.cameras.geometry.capture import read_capture
from gradsurgery_integrations.cameras.geometry.distance import log_depths
from gradsurgery_integrations.runs.sharing.placement import up_direction
from gradsurgery_integrations.scenes import View
from gradsurgery_integrations.training.backbones.camera import Camera
from gradsurgery_integrations.training.backbones.protocol import Backbone
from gradsurgery_integrations.training.capture import Capture


class Surroundings:
    """Which way is up, how far each real camera sees, and cameras anywhere among them.

    All of it is in the scene's coordinates.
    """

    def __init__(self, capture: Capture) -> None:
        self.capture, self.poses = capture, capture.scene.poses
        geometry = read_capture(self.poses, capture.scene.depths, capture.scene.points)
        self.up = up_direction(capture)
        logs = log_depths(geometry)
        unknown = np.full(len(self.poses), capture.frame.radius)
        self.depths: Floats = unknown if logs is None else np.exp(logs)

    def camera(self, view: View) -> Camera:
        """A camera that culls as the nearest real one does, since the model was trained so."""
        offsets = self.poses[:, :3, 3] - view.camera_to_world[:3, 3]
        nearest = self.capture.cameras[int(np.linalg.norm(offsets, axis=1).argmin())]
        camera = Camera.of(view, self.capture.frame, self.capture.device)
        return replace(camera, near_plane=nearest.near_plane)

    @torch.no_grad()
    def picture(self, model: Backbone, view: View) -> Tensor:
        """What `view` shows, at the model's own exposure."""
        image = model.render(self.camera(view)).over(self.capture.background)
        return image.nan_to_num().clamp(0, 1)


def centred_view(pose: Floats, focal: float, width: int, height: int) -> View:
    """A view with square pixels and its axis through the middle. `focal` is in pixels."""
    intrinsics = np.diag([focal, focal, 1.0])
    intrinsics[:2, 2] = width / 2, height / 2
    return View("", pose.astype(np.float64), intrinsics, width, height)


def resized(view: View, width: int) -> View:
    """The same picture with another number of pixels."""
    height = max(1, round(view.height * width / view.width))
    factors = np.array([[width / view.width], [height / view.height], [1]])
    return replace(view, intrinsics=view.intrinsics * factors, width=width, height=height)
