"""Recipes by seeds: the variants, running them, and telling differences from seed noise."""
