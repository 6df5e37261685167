"""A run's folder: checkpoints, exports, reports, and comparisons of several runs."""
