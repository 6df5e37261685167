"""What real cameras do to a picture: each its own colours, and auto-exposure."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_STREET_COLOURS = np.array([[1.08, 0.05, -0.03], [0.03, 0.95, 0.0], [-0.02, 0.06, 0.80]])
_STREET_GAMMA = 1.15
_TYPICAL_BRIGHTNESS = 0.53


@dataclass(frozen=True)
class Sensors:
    """How the ray caster's colours become a photo's."""

    second_camera: bool
    auto_exposure: bool

    def develop(self, pixels: NDArray[np.uint8], *, is_street: bool) -> NDArray[np.uint8]:
        rgb = pixels / 255
        if self.second_camera and is_street:
            rgb = (rgb @ _STREET_COLOURS.T).clip(0, 1) ** _STREET_GAMMA
        if self.auto_exposure:
            height, width = rgb.shape[:2]
            metered = rgb[height // 4 : height - height // 4, width // 4 : width - width // 4]
            rgb *= _TYPICAL_BRIGHTNESS / metered.mean()
        return np.asarray((rgb * 255).round().clip(0, 255), dtype=np.uint8)
