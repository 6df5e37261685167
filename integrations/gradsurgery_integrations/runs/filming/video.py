"""Pictures as an MP4 file that browsers and players open."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import av
from PIL.Image import Image

from gradsurgery_integrations.runs.storage import atomic


def write_video(frames: Iterable[Image], size: tuple[int, int], fps: int, path: Path) -> None:
    """H.264, for which both sides of `size` must be even."""
    # By name, since moving the index to the front, for streaming, reads the file again.
    with (
        atomic(path) as file,
        av.open(f"file:{file.name}", "w", "mp4", options={"movflags": "+faststart"}) as video,
    ):
        # Tagged with the matrix that the conversion uses, or players guess another for HD sizes.
        options = {"crf": "18", "preset": "fast", "colorspace": "smpte170m"}
        stream = video.add_stream("h264", rate=fps, options=options)
        codec = stream.codec_context
        (codec.width, codec.height), codec.pix_fmt = size, "yuv420p"
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_image(frame)))
        video.mux(stream.encode())
