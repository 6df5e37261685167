"""Structure from motion, by pycolmap: poses for photos without any, and points for poses."""

from gradsurgery_integrations.scenes.sfm.mapping import ReconstructionError, photos_to_scene
from gradsurgery_integrations.scenes.sfm.progress import Tracker, untracked
from gradsurgery_integrations.scenes.sfm.triangulation import with_triangulated_points

__all__ = [
    "ReconstructionError",
    "Tracker",
    "photos_to_scene",
    "untracked",
    "with_triangulated_points",
]
