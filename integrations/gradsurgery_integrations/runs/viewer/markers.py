"""The real cameras in viser's world, which is the training frame, as viser suits unit size."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from matplotlib.colors import to_rgb
from scipy.spatial.transform import Rotation
from viser import CameraFrustumHandle, SceneApi

from gradsurgery_integrations.cameras.geometry.arrays import Floats, sample_indices
from gradsurgery_integrations.runs.surroundings import Surroundings
from gradsurgery_integrations.runs.viewer.colouring import regime_color

_MARKERS_PER_REGIME = 200
_MARKER_SIZE = 0.012  # of the distance to what its regime sees


class Markers:
    """A frustum for each camera, in its regime's colour. A click on one calls `choose`."""

    def __init__(self, scene: SceneApi, place: Surroundings, choose: Callable[[int], None]) -> None:
        self._scene, self._place, self._choose = scene, place, choose
        self.all = scene.add_frame("/cameras", show_axes=False)
        self._frustums: dict[int, CameraFrustumHandle] = {}
        for label, cameras in enumerate(place.capture.regimes.groups.values()):
            size = _MARKER_SIZE * np.median(place.depths[cameras]) / place.capture.frame.radius
            for index in cameras[sample_indices(len(cameras), _MARKERS_PER_REGIME)].tolist():
                self._add(index, float(size), regime_color(label))

    def stand_at(self, camera: int) -> None:
        """Hide that camera's frustum, which would fill the screen and take every click."""
        for index, frustum in self._frustums.items():
            frustum.visible = index != camera

    def _add(self, index: int, size: float, color: str) -> None:
        view = self._place.capture.scene.views[index]
        position, _, _, fov = placement(self._place, index)
        self._frustums[index] = self._scene.add_camera_frustum(
            f"/cameras/{index}",
            fov,
            view.width / view.height,
            scale=size,
            variant="filled",  # or only the lines would take a click
            thickness=1.5,
            thickness_units="screen",
            color=np.array(to_rgb(color)),
            wxyz=np.roll(Rotation.from_matrix(view.camera_to_world[:3, :3]).as_quat(), 1),
            position=position,
        )
        self._frustums[index].on_click(lambda _: self._choose(index))


def placement(place: Surroundings, index: int) -> tuple[Floats, Floats, Floats, float]:
    """A real camera's position, the point it orbits, its up and its vertical field of view."""
    view, frame = place.capture.scene.views[index], place.capture.frame
    right, down, forward, position = view.camera_to_world[:3].T
    # As near to the scene's up as keeps the camera's roll, so that orbiting stays level.
    up = place.up - (place.up @ right) * right
    up = up / np.linalg.norm(up) if -up @ down > 0.2 else -down
    look_at = frame.from_world(position + place.depths[index] * forward)
    fov = 2 * math.atan(view.height / 2 / view.intrinsics[1, 1])
    return frame.from_world(position), look_at, up, fov
