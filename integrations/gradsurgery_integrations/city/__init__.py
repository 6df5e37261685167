"""A procedural city, photographed from the air and from the street by ray casting."""

from .layouts import LAYOUTS
from .writing import write_city

__all__ = ["LAYOUTS", "write_city"]
