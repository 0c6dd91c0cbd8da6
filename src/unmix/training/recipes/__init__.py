"""The recipes, by the name that `--recipe` takes."""

from unmix.training.recipe import Recipe
from unmix.training.recipes.topk import TopK
from unmix.training.recipes.topk_fixed import TopKFixed

RECIPES: dict[str, type[Recipe]] = {"topk": TopK, "topk-fixed": TopKFixed}
