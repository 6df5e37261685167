"""`gradsurgery render`."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import tyro

from gradsurgery_integrations.cli import printable, require_modules
from gradsurgery_integrations.cli.terminal import progress_bar
from gradsurgery_integrations.runs.open_options import OpenOptions
from gradsurgery_integrations.runs.storage import refuse_existing, require_folder
from gradsurgery_integrations.training.recipes import require

_OTHER_MEDIA = (".avi", ".exr", ".gif", ".jpeg", ".jpg", ".mkv", ".mov", ".webm", ".webp")


@dataclass
class RenderCommand:
    """Render a flight through the capture as a video, or pictures from given cameras.

    The flight follows the training cameras of each regime, farthest first, and does not look for
    obstacles. Given --cameras, it follows those in the order of their names. Pictures from the
    scene's own cameras have their photos' exposure, and everything else has the model's.
    """

    model: tyro.conf.Positional[Path]
    """A run's folder, or a 3DGS PLY."""
    out: Path
    """FILE.mp4 for a video, a folder for a PNG from each camera, or FILE.png for one camera."""
    cameras: str | None = None
    """test, train, all, a photo's name, a pattern such as 'street/*', or a pose file. None is a
    flight of its own for a video, and the test views for pictures."""
    width: int | None = None
    """In pixels. None is each camera's own, which for a video is kept from 640 to 1,920."""
    seconds: float = 12.0
    """Length of the video. A longer flight goes farther."""
    fps: int = 30
    """Frames per second."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace files that exist."""
    source: OpenOptions = field(default_factory=OpenOptions)

    def run(self) -> None:
        kind, width = self.out.suffix.lower(), self.width
        require("out", str(self.out), kind not in _OTHER_MEDIA, "FILE.mp4, FILE.png or a folder")
        require("width", width, width is None or 16 <= width <= 8192, "from 16 to 8192")
        require("seconds", self.seconds, 0 < self.seconds < math.inf, "positive")
        require("fps", self.fps, 1 <= self.fps <= 240, "from 1 to 240")
        from gradsurgery_integrations.runs.filming import output
        from gradsurgery_integrations.runs.opening import open_model

        is_file = kind in (".mp4", ".png")
        require_folder(self.out.parent if is_file else self.out)
        refuse_existing([self.out] if is_file else [], self.overwrite)
        if kind == ".mp4":
            require_modules("A video", ["av"])
        trainer = open_model(self.model, self.source)
        if kind == ".mp4":
            output.film(
                trainer, self.out, self.cameras,
                width=width, seconds=self.seconds, fps=self.fps, progress=progress_bar,
            )  # fmt: skip
            print(printable(f"Video: {self.out}"))
            return
        cameras = self.cameras or ("test" if trainer.capture.scored else "train")
        paths = output.photograph(
            trainer, self.out, cameras, width=width, overwrite=self.overwrite, progress=progress_bar
        )
        print(printable(f"{len(paths)} picture{'s' * (len(paths) > 1)}: {self.out}"))
