"""Gaussians made ready for other programs: cropped, stood upright and encoded."""
