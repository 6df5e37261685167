"""The reader of COLMAP's models, text and binary."""

from gradsurgery_integrations.scenes.colmap.model import is_model
from gradsurgery_integrations.scenes.colmap.reading import find_model, find_root, read_colmap

__all__ = ["find_model", "find_root", "is_model", "read_colmap"]
