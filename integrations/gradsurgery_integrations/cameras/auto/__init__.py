"""The heuristics behind `split_cameras(method="auto")`. Start at `verdict`."""
