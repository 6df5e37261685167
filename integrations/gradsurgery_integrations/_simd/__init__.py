"""Explicit vectors and threads for numba kernels. Knows nothing of splats."""
