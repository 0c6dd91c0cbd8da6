"""The recipes, by the name that `--recipe` takes."""

from unmix.training.recipe import Recipe
from unmix.training.recipes.batchtopk import BatchTopK
from unmix.training.recipes.gated import Gated
from unmix.training.recipes.jumprelu import JumpReLU, JumpReLUPaper
from unmix.training.recipes.l1 import L1
from unmix.training.recipes.matryoshka import Matryoshka
from unmix.training.recipes.tanh import Tanh
from unmix.training.recipes.topk import TopK
from unmix.training.recipes.topk_fixed import TopKFixed

RECIPES: dict[str, type[Recipe]] = {
    "l1": L1,
    "topk": TopK,
    "topk-fixed": TopKFixed,
    "gated": Gated,
    "tanh": Tanh,
    "jumprelu": JumpReLU,
    "jumprelu-paper": JumpReLUPaper,
    "batchtopk": BatchTopK,
    "matryoshka": Matryoshka,
}
