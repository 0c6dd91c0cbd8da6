"""`unmix toy recovery`: how well each recipe finds features that were planted."""

import time
from collections.abc import Callable
from typing import Any

import torch

from unmix.core import store
from unmix.core.errors import UnmixError
from unmix.core.hardware import require_memory
from unmix.core.options import count
from unmix.geometry.recovery import Planted, Recovered, trained
from unmix.reports.recovery import Recovery
from unmix.reports.sheet import Sheet
from unmix.reports.toys import Plateaus, Sparsity
from unmix.studies.folder import RunFolder
from unmix.studies.geometry_options import ToyOptions
from unmix.studies.options import MAX_TOKENS, check_l0
from unmix.studies.plan import find_recipe
from unmix.studies.report import load_sheet
from unmix.training import baselines
from unmix.training.engine import Diverged
from unmix.training.recipes import RECIPES
from unmix.training.recipes.topk import TopK

POOL, MEASURED = 2**19, 2**15  # samples that recovery trains on, again and again; and scores on
TOO_DENSE = 4  # times the recipes' L0, to show reconstruction without recovery


def _planted(settings: dict[str, Any], given: ToyOptions, seed: int) -> tuple[Planted, str]:
    names = "features", "dimensions", "active", "power", "correlation", "hierarchy"
    if given.planted is None:
        kinds = {
            "power": "with power-law frequencies",
            "correlation": "correlated",
            "hierarchy": "in a hierarchy",
        }
        about = "".join(f", {text}" for name, text in kinds.items() if settings[name])
        return Planted.of(*(settings[name] for name in names), seed), about  # type: ignore[call-arg]
    run = RunFolder(given.planted)
    found = load_sheet(run) if run.result.exists() else None
    if not isinstance(found, Sparsity | Plateaus) or any(getattr(given, name) for name in names):
        raise UnmixError(
            "--planted takes the folder of a sparsity or geometry experiment, which fixes the "
            "features."
        )
    model, earlier = found.models[-1], run.settings("toy")
    if earlier["correlated"] or earlier["anticorrelated"] or len(model.stored) < 2:
        raise UnmixError("--planted needs a toy model that stores several independent features.")
    settings["planted"] = store.file_name("", model.weight)
    directions = torch.tensor(model.weight).T[model.stored]
    return Planted(
        directions, torch.full([len(directions)], model.density), sizes=(0, 1)
    ), ", from a toy model"


def recovery(
    settings: dict[str, Any], given: ToyOptions, seed: int, device: torch.device
) -> Callable[[], Sheet]:
    planted, about = _planted(settings, given, seed)
    (features, n), chance = planted.directions.shape, torch.Generator().manual_seed(~seed)
    recipes = {name: recipe for name, recipe in map(find_recipe, settings["recipe"]) if recipe}
    if not recipes:
        raise UnmixError("Name a --recipe to train. The baselines are always there.")
    tokens, widths = (
        count(settings["tokens"], "tokens", MAX_TOKENS, 1000),
        settings["width"] or [2 * features],
    )
    settings |= {"recipe": list(recipes), "tokens": tokens}
    if recipes.keys() - RECIPES.keys():
        settings["started"] = time.time_ns()  # the user's own code may have changed
    size = 8 * min(tokens, POOL) * n + 8 * MEASURED * features + 16 * features * max(widths)
    require_memory(size, torch.device("cpu"), "Recovery", "Plant fewer --features or --dimensions.")
    values = planted.sample(MEASURED, chance)
    true_l0 = float((values > 0).sum(1).float().mean())
    check_l0(l0 := settings["l0"] or max(1, round(true_l0)), min(widths))

    def work() -> Recovery:
        h, notes = planted.activations(min(tokens, POOL), chance).to(device), []

        def scored(name: str, make: Callable[..., Any], *arguments: Any) -> list[Recovered]:
            start = time.perf_counter()
            try:
                dictionary = make(*arguments)
            except Diverged as error:
                notes.append(f"{name}: {error}")
                return []
            return [
                Recovered.of(
                    name, dictionary, planted.directions, values, time.perf_counter() - start
                )
            ]

        found = [
            one
            for width in widths
            for name, recipe in recipes.items()
            for one in scored(name, trained, recipe, h, width, l0, tokens, seed, name)
        ]
        if not found:
            raise UnmixError(notes[0])
        dense, few = min(TOO_DENSE * l0, widths[-1]), h[: 2**16]
        others = scored(
            name := f"topk at L0 {dense}", trained, TopK, h, widths[-1], dense, tokens, seed, name
        )
        others += scored("PCA", baselines.pca, few, min(l0, n)) + scored(
            "PCA, every axis", baselines.pca, few, n
        )
        others += scored("neurons", baselines.neurons, few, min(l0, n))
        others += scored("random", baselines.random, few, few, widths[-1], l0, seed)
        what = f"{features:,} features in {n:,} dimensions{about}"
        return Recovery(planted=what, true_l0=true_l0, recipes=found, others=others, notes=notes)

    return work
