"""Regimes without labels."""

import numpy as np

from .capture import Capture
from .clustering import distance_modes
from .distance import log_depths
from .regimes import Regimes, ranked
from .vertical import estimate_up


def find_regimes(capture: Capture) -> Regimes:
    measure = log_depths(capture)
    if measure is None:
        heights = capture.positions @ estimate_up(capture)
        measure = np.log(heights - heights.min() + 0.2 * capture.positions.std() + 1e-300)
    return ranked(distance_modes(measure), "grouped by distance to the scene", measure)
