"""The recipes. Each class here with a `name` is one that `--recipe` takes."""

from unmix.core.options import built_in_classes
from unmix.training.recipe import Recipe

RECIPES: dict[str, type[Recipe]] = built_in_classes(__name__)
