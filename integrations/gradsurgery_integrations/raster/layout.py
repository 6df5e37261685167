"""Constants that the kernels share."""

# gsplat's compositing thresholds.
MIN_ALPHA = 1 / 255
MAX_ALPHA = 0.999
MIN_TRANSMITTANCE = 1e-4

# A projected Gaussian is one record of 16 floats, a cache line. Its gradient has the same layout.
RECORD = 16
MEAN, CONIC, OPACITY, COLOR, DEPTH = 0, 2, 5, 6, 9
ABSGRAD = 10  # in gradient records only

# A block of 4x4 pixels is one vector. A tile is 8x8 blocks, so a set of its blocks is one int64.
BLOCK = 4
TILE_BLOCKS = 8
TILE = BLOCK * TILE_BLOCKS

GAUSSIANS_PER_TASK = 1024
