"""The commands for probes and monitors."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import unmix
from unmix.cli.app import MODEL, Device, Files, Flat, Json, Moved, NewOut, Seed, app, show
from unmix.core.errors import UnmixError
from unmix.studies.options import SamplingOptions
from unmix.studies.probe_options import ColumnOptions, ProbeOptions, RateOptions

Columns = Annotated[ColumnOptions, Flat]
COLUMNS, PROBE, RATE, SAMPLING = ColumnOptions(), ProbeOptions(), RateOptions(), SamplingOptions()


@app.command(sort_key=10)
def probe(
    model: Annotated[str, MODEL],
    /,
    *,
    data: Annotated[list[str], Parameter(help="Tables of texts and labels, or CoNLL-U files.")],
    test: Annotated[Files, Parameter(help="Other files to try the chosen probe on.")] = None,
    validation: Annotated[
        Files, Parameter(help="Data to choose on. Default: a fifth of --data.")
    ] = None,
    heldout: Annotated[
        Files, Parameter(help="Data to report on. Default: a fifth of --data.")
    ] = None,
    dictionary: Annotated[
        Path | None, Parameter(help="A run folder: fit a sparse probe on its latents.")
    ] = None,
    columns: Columns = COLUMNS,
    probing: Annotated[ProbeOptions, Flat] = PROBE,
    out: NewOut = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Find where a label can be read from a model, beside baselines and a control task."""
    options: dict[str, Any] = vars(columns) | vars(probing) | {"dictionary": dictionary}
    options |= {"test": test, "validation": validation, "heldout": heldout}
    show(unmix.probe(model, data, out=out, seed=seed, device=device, **options), as_json)


@app.command(sort_key=11)
def monitor(
    folder: Annotated[Path, Parameter(name="DIR", help="A probe's folder.")],
    /,
    *,
    rates: Annotated[RateOptions, Flat] = RATE,
    data: Annotated[
        Files, Parameter(help="Labelled text to calibrate on. Default: the probe's test data.")
    ] = None,
    test: Annotated[Files, Parameter(help="Shifted data to measure the monitor on.")] = None,
    columns: Columns = COLUMNS,
    score: Annotated[Files, Parameter(help="Score these files with the saved threshold.")] = None,
    prompt: Annotated[
        str | None, Parameter(help="Continue this, scoring each token.", allow_leading_hyphen=True)
    ] = None,
    sampling: Annotated[SamplingOptions, Parameter(name="*", group="With --prompt")] = SAMPLING,
    stop: Annotated[
        bool, Parameter(help="End at the first flagged token.", group="With --prompt")
    ] = False,
    out: Annotated[
        Path | None,
        Parameter(help="A new folder, for a second threshold. With --score, a new .jsonl file."),
    ] = None,
    model: Moved = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Set a probe's threshold at a false-positive rate; then flag files, or tokens as they come.

    Columns are by default those that the probe was given.
    """
    shared: dict[str, Any] = {"model": model, "device": device}
    if sum([bool(score), prompt is not None, bool(rates != RATE or data or test)]) > 1:
        raise UnmixError("Calibrate and test first; then give either --score or --prompt alone.")
    if score:
        show(unmix.scan(folder, score, column=columns.column, out=out, **shared), as_json)
    elif prompt is not None:
        shared |= vars(sampling) | {"stop": stop, "seed": seed}
        show(unmix.watch(folder, prompt, **shared), as_json)
    else:
        shared |= vars(rates) | vars(columns) | {"data": data, "test": test, "seed": seed}
        show(unmix.monitor(folder, out=out, **shared), as_json)
