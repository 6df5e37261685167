"""Scenes: captures in one form, read from COLMAP, transforms.json or Inria's cameras.json."""

from gradsurgery_integrations.scenes.loading import load_scene
from gradsurgery_integrations.scenes.photos import Photo
from gradsurgery_integrations.scenes.scene import Scene, View

__all__ = ["Photo", "Scene", "View", "load_scene"]
