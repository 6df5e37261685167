"""How far each camera is from what it looks at."""

import numpy as np

from .arrays import Floats
from .capture import Capture


def log_depths(capture: Capture) -> Floats | None:
    if capture.depths is None:
        return None
    return np.log(np.nan_to_num(capture.depths, nan=float(np.nanmedian(capture.depths))))
