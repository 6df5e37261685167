"""One browser tab: its controls, and its camera."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np
from PIL import ImageOps
from scipy.spatial.transform import Rotation
from torch import Tensor
from viser import ClientHandle, GuiDropdownHandle

from gradsurgery_integrations.losses import psnr
from gradsurgery_integrations.runs.surroundings import Surroundings, centred_view
from gradsurgery_integrations.runs.viewer.colouring import CONFLICT, PHOTO, REGIME, paragraph
from gradsurgery_integrations.runs.viewer.markers import Markers, placement
from gradsurgery_integrations.scenes import View
from gradsurgery_integrations.training.evaluation import render_and_photo
from gradsurgery_integrations.training.photos import to_image
from gradsurgery_integrations.training.trainer import Trainer

_PANEL_PIXELS = 800


class Tab:
    """The controls only note what is wanted: all rendering is left to the viewer's one thread."""

    def __init__(self, client: ClientHandle, place: Surroundings, first: int) -> None:
        self.client, self._place = client, place
        self.drawn: tuple[object, object] | None = None  # the camera and content of the canvas
        self.sharp = False
        self._compared: tuple[int, int] | None = None
        capture, gui = place.capture, client.gui
        self._labels = _camera_labels(place)
        self._markers = Markers(client.scene, place, self.ask_for)
        shown = gui.add_checkbox("Show cameras", True)
        shown.on_update(lambda _: setattr(self._markers.all, "visible", shown.value))
        hybrid = len(capture.by_regime(capture.train)) > 1
        self.colouring = gui.add_dropdown("Colour", [PHOTO, REGIME, CONFLICT], disabled=not hybrid)
        self.legend = gui.add_html("")
        self._chosen: GuiDropdownHandle[str] = gui.add_dropdown(
            "Camera", self._labels, initial_value=self._labels[first]
        )
        steps = {"Previous": -1, "Go there": 0, "Next": 1}
        buttons = gui.add_button_group("", list(steps))
        blank = np.zeros((1, 1, 3), np.uint8)
        self._render, self._photo = (
            gui.add_image(blank, label=label, format="jpeg", jpeg_quality=92)
            for label in ("Render", "Photo")
        )
        self._caption = gui.add_html("")
        self._wanted: int | None = first
        self._chosen.on_update(lambda event: self.ask_for(self.index) if event.client else None)
        buttons.on_click(lambda _: self.ask_for(self.index + steps[buttons.value]))

    @property
    def index(self) -> int:
        return self._labels.index(self._chosen.value)

    def ask_for(self, index: int) -> None:
        self._wanted = index % len(self._labels)

    def follow(self, trainer: Trainer) -> None:
        """Jump to the camera that was asked for, and keep its render beside its photo."""
        wanted, self._wanted = self._wanted, None
        if wanted is not None:
            self._chosen.value = self._labels[wanted]  # type: ignore[misc]  # mypy misses the setter
            self._jump(wanted)
        if self._compared != (shown := (self.index, trainer.renders)):
            self._compared = shown
            self._compare(trainer, shown[0])

    def view(self, longest_side: int) -> View:
        """What the canvas looks at, in the scene's coordinates."""
        camera, pose = self.client.camera, np.eye(4)
        pose[:3, :3] = Rotation.from_quat(np.roll(camera.wxyz, -1)).as_matrix()
        pose[:3, 3] = self._place.capture.frame.to_world(camera.position)
        sides = np.maximum([camera.image_width, camera.image_height], 1)
        width, height = np.ceil(sides * min(1, longest_side / sides.max())).astype(int).tolist()
        return centred_view(pose, height / 2 / math.tan(camera.fov / 2), width, height)

    def _jump(self, index: int) -> None:
        camera = self.client.camera
        position, look_at, up, fov = placement(self._place, index)
        with self.client.atomic():
            camera.position, camera.look_at, camera.up_direction = position, look_at, up
            camera.fov = fov
        self._markers.stand_at(index)

    def _compare(self, trainer: Trainer, index: int) -> None:
        capture = trainer.capture
        try:
            render, photo = render_and_photo(trainer, index)
        except (ValueError, OSError) as error:  # one damaged photo must not end the viewer
            self._render.visible = self._photo.visible = False
            self._caption.content = paragraph(str(error))
            return
        self._render.image, self._photo.image = _panel_sized(render), _panel_sized(photo)
        self._render.visible = self._photo.visible = True
        use = "trained on" if index in capture.train else "held out"
        decibels = float(psnr(render, photo, capture.photos[index].mask))
        name = capture.scene.views[index].name
        self._caption.content = paragraph(f"{name}, {use}: {decibels:.2f} dB")


def _camera_labels(place: Surroundings) -> list[str]:
    regimes, views = place.capture.regimes, place.capture.scene.views
    names = [f"{v.name} ({regimes.names[i]})" for v, i in zip(views, regimes.labels, strict=True)]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} {i}" for i, name in enumerate(names)]


def _panel_sized(image: Tensor) -> np.typing.NDArray[np.uint8]:
    return np.asarray(ImageOps.contain(to_image(image), (_PANEL_PIXELS, _PANEL_PIXELS)))
