from gradsurgery_integrations.training.recipes import RECIPES
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import Budget, Settings


def backbone_run(capture, backbone, recipe="default", *, renders=40, cap=1500, **options):
    recipe = RECIPES[recipe] if isinstance(recipe, str) else recipe
    return Run(capture, Settings(recipe, Budget(backbone, renders, cap)), **options)
