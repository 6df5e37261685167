"""Street plans. Lengths are in metres, z is up and the city's centre is the origin."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BLOCK = 17.0
PAVEMENT = 2.2
ROAD = 6.6
PITCH = BLOCK + 2 * PAVEMENT + ROAD


@dataclass(frozen=True)
class Layout:
    """A grid of blocks, and the horizon around it."""

    blocks: tuple[int, int]  # even, so that streets run along both axes
    horizon: tuple[float, float, float]  # radii of the dome on which the sky is painted

    @property
    def half_size(self) -> NDArray[np.float64]:
        """From the centre to the middle of the outermost roads."""
        return np.array([count * PITCH / 2 for count in self.blocks])

    @property
    def is_elongated(self) -> bool:
        return self.blocks[0] != self.blocks[1]

    def block_centres(self) -> list[tuple[float, float]]:
        xs, ys = ((np.arange(count) - (count - 1) / 2) * PITCH for count in self.blocks)
        return [(float(x), float(y)) for x in xs for y in ys]


#: The street plans that `write_city` can build.
LAYOUTS = {
    "block": Layout(blocks=(4, 4), horizon=(150, 150, 110)),
    "anisotropic": Layout(blocks=(8, 2), horizon=(210, 130, 110)),
}
