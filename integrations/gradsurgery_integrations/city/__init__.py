"""A procedural city, photographed from the air and from the street by ray casting."""

from gradsurgery_integrations.city.layouts import LAYOUTS
from gradsurgery_integrations.city.writing import write_city

__all__ = ["LAYOUTS", "write_city"]
