"""A flight as a video file, or cameras as picture files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from PIL.Image import Image

from gradsurgery_integrations.runs.exports import render_name
from gradsurgery_integrations.runs.filming.flight import fly
from gradsurgery_integrations.runs.filming.route import find_route
from gradsurgery_integrations.runs.filming.shots import choose_views
from gradsurgery_integrations.runs.storage import atomic, refuse_existing
from gradsurgery_integrations.runs.surroundings import Surroundings, resized
from gradsurgery_integrations.scenes import View
from gradsurgery_integrations.scenes.sfm import Tracker
from gradsurgery_integrations.training.evaluation import render_and_photo
from gradsurgery_integrations.training.photos import to_image
from gradsurgery_integrations.training.trainer import Trainer

_PACE = 0.5  # radians of motion in a second
_VIDEO_WIDTHS = 640, 1920


def film(
    trainer: Trainer,
    path: Path,
    cameras: str | None,
    *,
    width: int | None,
    seconds: float,
    fps: int,
    progress: Tracker,
) -> None:
    """Write a flight through the capture, or through `cameras` in the order of their names."""
    from gradsurgery_integrations.runs.filming.video import write_video

    capture, place = trainer.capture, Surroundings(trainer.capture)
    if cameras is None:
        route = find_route(place, _PACE * seconds)
    else:
        route = [view for view, _ in choose_views(capture, cameras)]
    shape = resized(
        route[-1], width or min(max(route[-1].width, _VIDEO_WIDTHS[0]), _VIDEO_WIDTHS[1])
    )
    size = shape.width + shape.width % 2, shape.height + shape.height % 2
    views = fly(route, max(2, round(seconds * fps)), size, capture.frame.radius)

    def frames(views: list[View]) -> Iterator[Image]:
        with progress("render", len(views), "frames") as on_frame:
            for done, view in enumerate(views, 1):
                yield to_image(place.picture(trainer.backbone, view))
                on_frame(done)

    write_video(frames(views), size, fps, path)


def photograph(
    trainer: Trainer,
    out: Path,
    cameras: str,
    *,
    width: int | None,
    overwrite: bool,
    progress: Tracker,
) -> list[Path]:
    """Write a PNG for each camera into the folder `out`, or the only one to a PNG `out`."""
    place, shots = Surroundings(trainer.capture), choose_views(trainer.capture, cameras)
    paths = [
        out / render_name(number if index is None else index, view.name)
        for number, (view, index) in enumerate(shots)
    ]
    if out.suffix.lower() == ".png":
        if len(shots) > 1:
            raise ValueError(f"{out} holds one picture, not {len(shots)}: make --out a folder")
        paths = [out]
    refuse_existing(paths, overwrite)
    with progress("render", len(shots), "pictures") as on_picture:
        for done, ((view, index), path) in enumerate(zip(shots, paths, strict=True), 1):
            if index is not None and width is None:
                image = render_and_photo(trainer, index)[0]
            else:
                image = place.picture(trainer.backbone, resized(view, width or view.width))
                image = image if index is None else trainer.expose(image, index).clamp(0, 1)
            with atomic(path) as file:
                to_image(image).save(file, "PNG")
            on_picture(done)
    return paths
