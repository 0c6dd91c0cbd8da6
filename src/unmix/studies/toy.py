"""`unmix toy`: experiments on superposition."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import brentq

from unmix.core.errors import UnmixError
from unmix.core.hardware import pick_device
from unmix.core.options import as_seed, one_of
from unmix.geometry import superposition
from unmix.geometry.indices import mixture
from unmix.geometry.superposition import Toys, World, dimensionality, exact_loss
from unmix.reports.sheet import Sheet
from unmix.reports.toys import Phases, Plateaus, Sparsity, Toy, Worked
from unmix.studies.folder import Device
from unmix.studies.geometry_options import ToyOptions
from unmix.studies.sheets import study
from unmix.studies.toy_recovery import recovery
from unmix.training.recipes import RECIPES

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
        as_seed(seed),
        pick_device(device),
    )
    settings = given.over(DEFAULTS[experiment], experiment)
    work: Callable[[], Sheet]
    if experiment == "recovery":
        work = recovery(settings, given, seed, place)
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
