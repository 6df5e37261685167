"""Find the near and far regimes of a capture and draw views from them, on numpy and torch."""

from .adapters import poses_of
from .regimes import Regimes
from .sampler import PAIRINGS, AltitudeBalancedSampler, Pairing
from .split import METHODS, split_cameras

__all__ = [
    "METHODS",
    "PAIRINGS",
    "AltitudeBalancedSampler",
    "Pairing",
    "Regimes",
    "poses_of",
    "split_cameras",
]
