"""The reader of COLMAP's models, text and binary."""

from gradsurgery_integrations.scenes.colmap.finding import find_root, largest, models_in
from gradsurgery_integrations.scenes.colmap.model import is_model
from gradsurgery_integrations.scenes.colmap.reading import read_colmap

__all__ = ["find_root", "is_model", "largest", "models_in", "read_colmap"]
