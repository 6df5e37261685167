"""Scaffold-GS (Lu et al., 2024, arXiv 2312.00109)."""

from gradsurgery_integrations.training.backbones.scaffold.backbone import Scaffold

__all__ = ["Scaffold"]
