"""The commands about superposition and the shapes of features."""

from typing import Annotated

from cyclopts import Parameter

import unmix
from unmix.cli.app import MODEL, Device, Flat, Json, NewOut, Seed, app, show
from unmix.studies.geometry_options import ShapeOptions, ToyOptions

TOY = ToyOptions()


@app.command(sort_key=18)
def toy(
    experiment: Annotated[str, Parameter(help="example, sparsity, phases, geometry or recovery.")],
    /,
    *,
    options: Annotated[ToyOptions, Flat] = TOY,
    out: NewOut = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Run an experiment on superposition, or see how well each recipe recovers known features."""
    show(unmix.toy(experiment, out=out, seed=seed, device=device, **vars(options)), as_json)


@app.command(sort_key=19)
def shapes(
    model: Annotated[str, MODEL],
    /,
    *,
    options: Annotated[ShapeOptions | None, Flat] = None,
    out: NewOut = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Find features that are circles and not lines, or concepts' directions in the unembedding."""
    given = vars(options) if options else {}
    show(unmix.shapes(model, out=out, seed=seed, device=device, **given), as_json)
