"""Rounds that span several ranks."""

from gradsurgery.distributed.placement import Distribution
from gradsurgery.distributed.ranks import Ranks

__all__ = ["Distribution", "Ranks"]
