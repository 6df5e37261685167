"""A capture's geometry and its measures: poses, heights, viewing distances and their clusters."""
