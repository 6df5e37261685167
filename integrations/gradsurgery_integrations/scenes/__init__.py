"""Read captures (COLMAP, transforms.json, Inria's cameras.json) into one form."""

from .loading import load_scene
from .photos import Photo
from .scene import Scene, View

__all__ = ["Photo", "Scene", "View", "load_scene"]
