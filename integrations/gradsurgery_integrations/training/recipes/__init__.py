"""Recipes: named sets of the choices that a comparison varies, and the schedule they share."""

from gradsurgery_integrations.training.recipes.options import parse_assignment, require
from gradsurgery_integrations.training.recipes.recipe import RECIPES, Recipe, named_recipe

__all__ = ["RECIPES", "Recipe", "named_recipe", "parse_assignment", "require"]
