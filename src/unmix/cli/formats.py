"""The commands that read and write other tools' files."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import unmix
from unmix.cli.app import TEXT, Device, Json, Moved, Out, Seed, app, show
from unmix.cli.steering import SAVED, Latent, Positive, Strength

UNSTATED = "Default: what the files say."


@app.command(name="import", sort_key=30)
def import_(
    path: Annotated[str, Parameter(help="A folder, or a hub repository as owner/name/folder.")],
    /,
    *,
    out: Out,
    model: Annotated[str | None, Parameter(help=f"The model that it is for. {UNSTATED}")] = None,
    site: Annotated[str | None, Parameter(help=f"Where it reads. {UNSTATED}")] = None,
    output_site: Annotated[str | None, Parameter(help=f"What it predicts. {UNSTATED}")] = None,
    text: Annotated[list[str] | None, TEXT] = None,
    tokens: Annotated[str, Parameter(help="How much of the text to keep for a survey.")] = "1M",
    labels: Annotated[list[str] | None, Parameter(help="Neuronpedia's explanations.")] = None,
    scale: Annotated[float | None, Parameter(help="SAELens's norm_scaling_factor.")] = None,
    column: Annotated[str | None, Parameter(help="The column that holds the text.")] = None,
    context: Annotated[int | None, Parameter(help="Tokens at once. Default: up to 128.")] = None,
    dtype: Annotated[str | None, Parameter(help="The model's: float32 or bfloat16.")] = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Bring in a dictionary from SAELens, sparsify, Gemma Scope or dictionary_learning."""
    options: dict[str, Any] = {"model": model, "site": site, "output_site": output_site}
    options |= {"column": column, "context": context, "dtype": dtype}
    options |= {"text": text, "tokens": tokens, "labels": labels, "scale": scale}
    show(unmix.import_(path, out=out, seed=seed, device=device, **options), as_json)


@app.command(sort_key=31)
def export(
    folder: Annotated[Path, Parameter(name="DIR", help=f"A run folder. For an edit: {SAVED}")],
    /,
    *,
    format: Annotated[
        str,
        Parameter(
            help="saelens: the dictionary. parquet: statistics, labels and examples. "
            "ablated: a transformers folder whose weights never write the direction. "
            "gguf: a llama.cpp control vector."
        ),
    ],
    out: Annotated[Path, Parameter(help="The new folder or file.")],
    latent: Latent = None,
    positive: Positive = None,
    strength: Strength = 1.0,
    model: Moved = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Write a dictionary, its findings or an edit in another program's format."""
    options: dict[str, Any] = {"latent": latent, "positive": positive, "strength": strength}
    show(
        unmix.export(folder, format=format, out=out, model=model, device=device, **options), as_json
    )
