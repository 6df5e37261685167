"""`gradsurgery view`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from gradsurgery_integrations.cli import require_modules
from gradsurgery_integrations.runs.open_options import OpenOptions

if TYPE_CHECKING:
    from viser import ViserServer


@dataclass(frozen=True)
class Address:
    """Where the viewer listens."""

    host: str = "127.0.0.1"
    """This machine only, by default. Whoever can reach the address sees the photos."""
    port: int = 8080
    """0 takes any free port."""

    @contextmanager
    def serve(self) -> Iterator["ViserServer"]:
        require_modules("The viewer", ["viser"])
        from gradsurgery_integrations.runs.viewer.server import listening

        with listening(self.host, self.port) as server:
            yield server


@dataclass
class ViewCommand:
    """Look at a model in the browser, with its cameras, photos and the pull of each regime.

    Drag to orbit, right-drag to pan and scroll to zoom. A click on a camera goes there, and shows
    its photo and PSNR.

    With two regimes, Gaussians can be coloured by the regime whose views give them the longest
    gradients, or pink where the regimes' mean gradients cancel. Both use up to 48 training views of
    each. Near convergence the gradients must cancel wherever both regimes still pull, so pink marks
    a compromise, however small.
    """

    model: tyro.conf.Positional[Path]
    """A run's folder, or a 3DGS PLY."""
    address: Address = field(default_factory=Address)
    source: OpenOptions = field(default_factory=OpenOptions)

    def run(self) -> None:
        with self.address.serve() as server:
            from gradsurgery_integrations.runs.opening import open_model
            from gradsurgery_integrations.runs.viewer.server import url_of
            from gradsurgery_integrations.runs.viewer.viewer import Viewer

            trainer = open_model(self.model, self.source)
            viewer = Viewer(server, trainer.capture)
            with suppress(KeyboardInterrupt):
                print(f"Viewer: {url_of(server)} (Ctrl-C ends it)", flush=True)
                viewer.serve(trainer)
