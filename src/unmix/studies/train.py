"""`unmix train`: from a model and text, or saved activations, to measured dictionaries."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unmix.core import ranks
from unmix.core.errors import UnmixError
from unmix.inputs.model import Model
from unmix.inputs.sources import Src
from unmix.reports.forecast import Forecast
from unmix.reports.results import Training
from unmix.studies import forecast
from unmix.studies.folder import Device, RunFolder
from unmix.studies.job import Job
from unmix.studies.material import FromFile, FromText
from unmix.studies.options import MAX_DICTIONARIES, DataOptions, TrainOptions
from unmix.studies.plan import Plan


def train(
    model: str | Path | Model | None = None,
    text: Src | None = None,
    *,
    out: str | Path,
    activations: str | Path | None = None,
    dry_run: bool = False,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Training | Forecast:
    """Train one dictionary into the folder `out`, and measure it on held-out tokens.

    `options` are the flags of `unmix train`, such as site, recipe, width, l0 and tokens. `recipe`
    may be a subclass of `Recipe`, and `callback` a function. The same call again continues where
    it stopped. `dry_run` returns the estimated time, memory and disk.
    """
    job = prepare(model, text, activations, out, device, {"": {}}, options | {"seed": seed})
    return forecast.training(job) if dry_run else finish(job)


def train_many(
    model: str | Path | Model | None,
    text: Src | None,
    dictionaries: Mapping[str, Mapping[str, Any]],
    *,
    out: str | Path,
    activations: str | Path | None = None,
    device: Device = None,
    **options: Any,
) -> dict[str, Training | None]:
    """Train many dictionaries, at one site or several, from one forward pass.

    `dictionaries` maps each one's name to its own options of `train`; `options` apply to all.
    Each gets the run folder `out`/dictionaries/name. The result is None for one that diverged.
    """
    names = {name.lower() for name in dictionaries if re.fullmatch(r"\w[\w.-]{0,99}", name)}
    if len(names) != len(dictionaries) or not 0 < len(names) <= MAX_DICTIONARIES:
        raise UnmixError(
            f"Give 1 to {MAX_DICTIONARIES:,} dictionaries, with different names made of letters, "
            "digits, dots and dashes."
        )
    job = prepare(model, text, activations, out, device, dictionaries, options)
    job.check()
    with ranks.together():
        failed = job.run()
    return {
        name: None if name in failed else Training.load(job.folder(name).training)
        for name in dictionaries
    }


def prepare(
    model: str | Path | Model | None,
    text: Src | None,
    activations: str | Path | None,
    out: str | Path,
    device: Device,
    dictionaries: Mapping[str, Mapping[str, Any]],
    options: dict[str, Any],
) -> Job:
    """Check the options, and then the inputs, which take longer."""
    data, home = DataOptions.take(options), RunFolder(out)
    merged = {name: {"seed": 0, **options, **own} for name, own in dictionaries.items()}
    chosen = {name: (own.pop("seed"), TrainOptions(**own)) for name, own in merged.items()}
    home.check_writable()
    sites = [own.output_site or own.site for _, own in chosen.values()]
    source: FromText | FromFile
    if model is not None and text is not None and activations is None:
        source = FromText(model, text, device, data, sites)
    elif model is None and text is None and activations is not None:
        source = FromFile(activations, device, data)
    else:
        raise UnmixError("Give a model first and then --text, or else --activations alone.")
    return Job(source, home, {n: Plan.of(own, source, seed) for n, (seed, own) in chosen.items()})


def finish(job: Job) -> Training:
    """Run a job of one dictionary."""
    job.check()
    with ranks.together():
        failures = job.run()
    if failures:
        raise UnmixError(
            f"{job.home.path}: {failures['']}\n"
            f"Try a --rate below {job.plans[''].settings.rate:g}, with a new --out."
        )
    return Training.load(job.home.training)
