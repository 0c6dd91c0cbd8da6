"""One dictionary to make: its options, checked and turned into settings."""

import math
from dataclasses import dataclass, replace
from typing import Any

from unmix.core.dictionary import Dictionary, Origin
from unmix.core.errors import UnmixError
from unmix.core.options import as_seed, count, from_file
from unmix.studies.material import FromFile, FromText
from unmix.studies.options import MAX_TOKENS, MAX_WIDTH, TrainOptions, check_l0
from unmix.training.penalty import PenaltyRecipe
from unmix.training.recipe import Recipe
from unmix.training.recipes import RECIPES
from unmix.training.recipes.topk import TopK
from unmix.training.settings import Settings

BASELINES = ("neurons", "pca", "random")
L0 = 32


@dataclass(frozen=True)
class Plan:
    """`recipe` is None for a baseline or a `given` one. `size` is its two matrices' bytes."""

    name: str
    recipe: type[Recipe] | None
    origin: Origin
    settings: Settings
    tokens: int
    snapshots: list[int]  # steps
    size: int
    given: Dictionary | None = None

    @classmethod
    def of(cls, options: TrainOptions, source: FromText | FromFile, seed: int) -> "Plan":
        name, recipe = find_recipe(options.recipe)
        origin = source.origin(options.site, options.output_site)
        n, tokens = source.width(origin.site), count(options.tokens, "tokens", MAX_TOKENS)
        for flag, applies in {
            "coefficient": recipe and issubclass(recipe, PenaltyRecipe),
            "auxk": recipe and issubclass(recipe, TopK),
            "rate": recipe,
            "snapshots": recipe,
            "width": name not in ("neurons", "pca"),
            "output_site": name not in ("neurons", "pca"),
        }.items():
            if getattr(options, flag) and not applies:
                raise UnmixError(f"--{flag.replace('_', '-')} does not apply to the recipe {name}.")
        usual = {"neurons": n, "pca": 2 * n}.get(name, 2 ** int(math.log2(8 * n)))
        width = count(options.width or usual, "width", MAX_WIDTH)
        l0 = count(
            options.l0 or (min(L0, width // 2) if options.coefficient else L0), "l0", MAX_WIDTH
        )
        check_l0(l0, width)
        settings = Settings.derive(
            n=n,
            width=width,
            l0=l0,
            tokens=tokens,
            seed=as_seed(seed),
            auxk=options.auxk,
            coefficient=options.coefficient,
            rate_factor=recipe.rate_factor if recipe else 1.0,
        )
        settings = replace(settings, rate=options.rate or settings.rate)
        earlier = (settings.steps // 2 ** (i + 1) for i in range(int(options.snapshots)))
        size = 4 * width * (n + source.width(origin.target))
        return cls(name, recipe, origin, settings, tokens, sorted(set(earlier) - {0}), size)

    def choices(self) -> dict[str, Any]:
        """What a folder records, and compares when the command is given again."""
        origin, names = self.origin, ["width", "seed"]
        names += [] if self.given else ["l0", "coefficient", "rate", "auxk"]
        return {
            "dictionary": self.given and self.given.digest,
            "site": origin.site and str(origin.site),
            "output_site": str(origin.output_site) if origin.transcodes else None,
            "recipe": self.name,
            "tokens": self.tokens,
            "snapshots": len(self.snapshots),
        } | {name: getattr(self.settings, name) for name in names}


def find_recipe(recipe: str | type[Recipe]) -> tuple[str, type[Recipe] | None]:
    """A recipe's name and class, from its name, FILE.py:CLASS, or the class itself."""
    found: Any = recipe
    if isinstance(recipe, str):
        if (known := recipe.lower()) in (*RECIPES, *BASELINES):
            return known, RECIPES.get(known)
        if ".py:" not in recipe:
            choices = ", ".join([*RECIPES, *BASELINES])
            raise UnmixError(f"There is no recipe '{recipe}'.\nUse {choices}, or FILE.py:CLASS.")
        found = from_file(recipe, "recipe")
    if not (isinstance(found, type) and issubclass(found, Recipe)):
        raise UnmixError(f"The recipe {recipe} is not a subclass of unmix.Recipe.")
    for method in ("forward", "finish"):
        if getattr(found, method) is getattr(Recipe, method):
            raise UnmixError(f"The recipe {found.__name__} needs a method named {method}.")
    return next((name for name, known in RECIPES.items() if known is found), found.__name__), found
