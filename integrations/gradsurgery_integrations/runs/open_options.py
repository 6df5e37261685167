"""The flags of every command that opens a trained model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class OpenOptions:
    """Which scene the model is of, and how that is read."""

    scene: Path | None = None
    """The scene that the model was trained on. A run remembers it; a PLY needs it."""
    downscale: float | None = None
    """Shrink the photos by this factor. None is as in the run, or for a PLY as `train` does."""
    score_grouping: str | None = None
    """How cameras are split into regimes. None is as in the run, or auto."""
    background: Literal["black", "white"] | None = None
    """What shows where no splat covers a pixel. None is as in the run, or black."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes a GPU if there is one."""
