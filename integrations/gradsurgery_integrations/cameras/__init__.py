"""The near and far regimes of a capture, and a sampler that draws views from them."""

from gradsurgery_integrations.cameras.geometry.adapters import poses_of
from gradsurgery_integrations.cameras.regimes import Regimes
from gradsurgery_integrations.cameras.sampler import PAIRINGS, AltitudeBalancedSampler, Pairing
from gradsurgery_integrations.cameras.split import METHODS, split_cameras

__all__ = [
    "METHODS",
    "PAIRINGS",
    "AltitudeBalancedSampler",
    "Pairing",
    "Regimes",
    "poses_of",
    "split_cameras",
]
