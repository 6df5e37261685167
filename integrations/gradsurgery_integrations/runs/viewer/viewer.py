"""What every tab shares, and the loop that draws for them."""

from __future__ import annotations

import math
import time

import numpy as np
from viser import ViserServer

from gradsurgery_integrations.runs.surroundings import Surroundings
from gradsurgery_integrations.runs.viewer import colouring
from gradsurgery_integrations.runs.viewer.markers import placement
from gradsurgery_integrations.runs.viewer.tab import Tab
from gradsurgery_integrations.training.backbones.protocol import Backbone
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.photos import to_image
from gradsurgery_integrations.training.pull import Pull, measure_pull
from gradsurgery_integrations.training.trainer import Trainer

_DRAFT_SIDE, _SHARP_SIDE = 480, 1600  # pixels
_DRAFT_SECONDS = 0.05
_SHARE_OF_TRAINING = 0.2
_POLL_SECONDS = 0.01


class Viewer:
    """The model of a capture in any number of tabs. It renders only when it is called."""

    def __init__(self, server: ViserServer, capture: Capture) -> None:
        self._server, self._place = server, Surroundings(capture)
        self._tabs: dict[int, Tab] = {}
        self._pull: tuple[int, Pull] | None = None
        self._paintings: dict[str, Backbone] = {}
        self._draft_side = _DRAFT_SIDE
        self._due = 0.0
        farthest = list(capture.by_regime(capture.train).values())[-1]
        self._first = farthest[len(farthest) // 2]
        server.scene.set_up_direction(self._place.up)
        start = server.initial_camera
        start.position, start.look_at, start.up, start.fov = placement(self._place, self._first)
        self._status = server.gui.add_html("", order=-2)
        server.gui.add_html(colouring.regime_legend(capture.regimes), order=-1)

    def serve(self, trainer: Trainer) -> None:
        """Draw until interrupted."""
        while True:
            self.refresh(trainer)
            time.sleep(_POLL_SECONDS)

    def between_steps(self, trainer: Trainer) -> None:
        """Draw, unless that would take too much of the training's time."""
        started = time.monotonic()
        if started >= self._due and self._server.get_clients():
            with trainer.off_the_clock():
                self.refresh(trainer)
            self._due = started + min((time.monotonic() - started) / _SHARE_OF_TRAINING, 2.0)

    def refresh(self, trainer: Trainer) -> None:
        """Bring every tab up to date: a draft while its camera moves, then a sharp image."""
        clients = self._server.get_clients()
        self._tabs = {
            key: self._tabs.get(key) or Tab(client, self._place, self._first)
            for key, client in clients.items()
        }
        done = f" after {trainer.renders:,} renders" if trainer.renders else ""
        self._status.content = colouring.paragraph(
            f"{trainer.backbone.gaussians:,} Gaussians{done}"
        )
        if all(tab.colouring.value == colouring.PHOTO for tab in self._tabs.values()):
            self._forget_stale_pull(trainer)
        for tab in self._tabs.values():
            tab.follow(trainer)
            self._draw(tab, trainer)

    def _draw(self, tab: Tab, trainer: Trainer) -> None:
        colours, sharp = tab.colouring.value, tab.view(_SHARP_SIDE)
        model = self._model_in(colours, tab, trainer)
        camera = sharp.camera_to_world.round(6).tobytes(), sharp.intrinsics.tobytes()
        content = colours, trainer.renders
        moved = tab.drawn is None or tab.drawn[0] != camera
        if tab.sharp and tab.drawn == (camera, content):
            return
        tab.drawn, tab.sharp = (camera, content), not moved
        started = time.monotonic()
        image = to_image(self._place.picture(model, tab.view(self._draft_side) if moved else sharp))
        tab.client.scene.set_background_image(np.asarray(image), "jpeg", jpeg_quality=90)
        if moved:
            haste = math.sqrt(_DRAFT_SECONDS / max(time.monotonic() - started, 1e-3))
            self._draft_side = int(np.clip(self._draft_side * haste, 320, _SHARP_SIDE))

    def _model_in(self, colours: str, tab: Tab, trainer: Trainer) -> Backbone:
        regimes = trainer.capture.regimes
        if colours == colouring.PHOTO:
            one = "Colouring by regime needs two regimes: see --score-grouping."
            tab.legend.content = colouring.paragraph(one) if tab.colouring.disabled else ""
            return trainer.backbone
        if self._pull is None:
            tab.legend.content = colouring.paragraph("Taking gradients...")
            self._pull = trainer.renders, measure_pull(trainer)
        renders, pull = self._pull
        if colours not in self._paintings:
            self._paintings[colours] = colouring.painted(pull, regimes, colours)
        if tab.drawn is None or tab.drawn[1] != (colours, trainer.renders):
            age = f"As it was after {renders:,} renders. To renew it, go by {colouring.PHOTO}."
            note = colouring.paragraph(age) if renders != trainer.renders else ""
            tab.legend.content = colouring.pull_legend(pull, regimes, colours) + note
        return self._paintings[colours]

    def _forget_stale_pull(self, trainer: Trainer) -> None:
        if self._pull is not None and self._pull[0] != trainer.renders:
            self._pull, self._paintings = None, {}
