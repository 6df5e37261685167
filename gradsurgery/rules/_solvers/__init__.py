"""Exact, batched solvers for the small problems that rules pose. Each is bounded in time."""
