"""`unmix toy`: experiments on superposition, and on the recovery of features that are known."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import brentq

from unmix.core import store
from unmix.core.errors import UnmixError
from unmix.core.hardware import pick_device, require_memory
from unmix.core.options import count, one_of
from unmix.geometry import superposition
from unmix.geometry.indices import mixture
from unmix.geometry.recovery import Planted, Recovered, trained
from unmix.geometry.superposition import Toys, World, dimensionality, exact_loss
from unmix.reports.recovery import Recovery
from unmix.reports.sheet import Sheet
from unmix.reports.toys import Phases, Plateaus, Sparsity, Toy, Worked
from unmix.studies.folder import Device, RunFolder
from unmix.studies.geometry_options import ToyOptions
from unmix.studies.options import MAX_SEED, MAX_TOKENS, check_l0
from unmix.studies.plan import find_recipe
from unmix.studies.report import load_sheet
from unmix.studies.sheets import study
from unmix.training import baselines
from unmix.training.engine import Diverged
from unmix.training.recipes import RECIPES, TopK

_SETS = {"linear": False, "correlated": [], "anticorrelated": []}
DEFAULTS: dict[str, dict[str, Any]] = {
    "example": {},
    "sparsity": {"features": 5, "dimensions": 2, "importance": 0.9, "steps": 2000, "starts": 8}
    | {"density": [1, 0.5, 0.3, 0.2, 0.1, 0.05], **_SETS},
    "phases": {"grid": 20, "steps": 1000, "starts": 8},
    "geometry": {"features": 40, "dimensions": 6, "importance": 1.0, "steps": 4000, "starts": 2}
    | {"density": np.geomspace(1, 0.04, 40).round(4).tolist(), **_SETS},
    "recovery": {
        "features": 512,
        "dimensions": 128,
        "active": 5.0,
        "power": 0.0,
        "correlation": 0.0,
        "l0": None,
    }
    | {"hierarchy": False, "planted": None, "recipe": list(RECIPES), "width": None, "tokens": "2M"},
}
POOL, MEASURED = 2**19, 2**15  # samples that recovery trains on, again and again; and scores on
TOO_DENSE = 4  # times the recipes' L0, to show reconstruction without recovery


def toy(
    experiment: str,
    *,
    out: str | Path | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Sheet:
    """Run example, sparsity, phases, geometry or recovery. `options` are the flags of `unmix
    toy`."""
    one_of(experiment, "experiment", list(DEFAULTS))
    given, seed, place = (
        ToyOptions(**options),
        count(seed, "seed", MAX_SEED, 0),
        pick_device(device),
    )
    settings = given.over(DEFAULTS[experiment], experiment)
    work: Callable[[], Sheet]
    if experiment == "recovery":
        work = _recovery(settings, given, seed, place)
    elif experiment in ("sparsity", "geometry"):
        work = _sweep(settings, experiment, seed, place)
    else:
        work = _example if experiment == "example" else lambda: _phases(settings, seed, place)
    return study("toy", settings | {"experiment": experiment, "seed": seed}, out, lambda _: work())


def _example() -> Worked:
    weight, densities = superposition.triangle(), (np.arange(101) / 100).tolist()
    kinds = {
        "With ReLU": (weight, True),
        "Without": (weight, False),
        "One dropped": (torch.eye(2, 3), True),
    }
    even = torch.quasirandom.SobolEngine(2).draw(2**17, dtype=torch.float64) + 2**-18
    angles = 2 * torch.pi * even[:, 0]
    clouds = {
        "Gaussian": torch.special.ndtri(even),
        "Circle": torch.stack([angles.cos(), angles.sin()], 1),
    }

    def saving(density: float) -> float:
        return exact_loss(torch.eye(2, 3), density, True) - exact_loss(weight, density, True)

    return Worked(
        weight=weight.tolist(),
        densities=densities,
        losses={
            name: [exact_loss(w, p, relu) for p in densities] for name, (w, relu) in kinds.items()
        },
        shown=[10, 30, 50],
        break_even=brentq(saving, 0.01, 1),
        dimensionality=float(dimensionality(weight).mean()),
        # Both clouds look the same from every side, so one angle stands for all.
        mixtures={name: mixture(cloud.numpy(), 1) for name, cloud in clouds.items()},
    )


def _sweep(
    settings: dict[str, Any], experiment: str, seed: int, device: torch.device
) -> Callable[[], Sheet]:
    features, dimensions, relu = (
        settings["features"],
        settings["dimensions"],
        not settings["linear"],
    )
    if dimensions >= features:
        raise UnmixError("Superposition needs more --features than --dimensions.")
    density = torch.tensor(
        sorted(settings["density"], reverse=True), dtype=torch.float32, device=device
    )
    importance = settings["importance"] ** torch.arange(float(features), device=device)
    if not importance.isfinite().all():
        raise UnmixError(
            "That --importance grows too large over so many features. Bring it nearer 1."
        )
    sets = (
        [[*map(int, one.split(","))] for one in settings[name]]
        for name in ("correlated", "anticorrelated")
    )
    world = World(density, importance.expand(len(density), -1), *sets)

    def work() -> Sheet:
        steps, starts = settings["steps"], settings["starts"]
        toys = Toys.train(world, dimensions, relu=relu, steps=steps, starts=starts, seed=seed)
        each = toys.weight, toys.bias, dimensionality(toys.weight)
        columns = [density.tolist(), *(part.tolist() for part in each), toys.loss(world, seed)]
        models = list(map(Toy, *columns, world.loss_alone(dimensions).tolist()))
        return (
            Sparsity(relu=relu, models=models)
            if experiment == "sparsity"
            else Plateaus(models=models)
        )

    return work


def phase_world(grid: int, device: torch.device) -> World:
    density, second = (
        torch.cartesian_prod(torch.logspace(-2, 0, grid), torch.logspace(-1, 1, grid)).to(device).T
    )
    return World(density, torch.stack([torch.ones_like(second), second], 1))


def _phases(settings: dict[str, Any], seed: int, device: torch.device) -> Phases:
    world, grid, starts = (
        phase_world(settings["grid"], device),
        settings["grid"],
        settings["starts"],
    )
    toys = Toys.train(world, 1, steps=settings["steps"], starts=starts, seed=seed)
    return Phases(
        densities=world.density[::grid].tolist(),
        importances=world.importance[:grid, 1].tolist(),
        trained=superposition.phase(toys.weight).view(grid, grid).tolist(),
        theory=superposition.best_phase(world.density, world.importance[:, 1])
        .view(grid, grid)
        .tolist(),
        starts=starts,
    )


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


def _recovery(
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
