"""Cameras, scenes, rasterizer and trainer for Gaussian splatting with gradsurgery."""
