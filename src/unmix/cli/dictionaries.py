"""The commands that train, score and explain dictionaries."""

import json
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import unmix
from unmix.chat.options import ChatOptions
from unmix.cli.app import (
    MODEL,
    TEXT,
    Asking,
    Device,
    Flat,
    Folder,
    Json,
    Moved,
    Out,
    Seed,
    app,
    show,
)
from unmix.core.errors import UnmixError
from unmix.studies.options import DataOptions, EvalOptions, SweepOptions, TrainOptions

Train = Annotated[TrainOptions, Flat]
Eval = Annotated[EvalOptions, Flat]
Data = Annotated[DataOptions, Flat]
Sweep = Annotated[SweepOptions, Flat]
DryRun = Annotated[bool, Parameter(help="Show the number of questions and their cost, and stop.")]
Trial = Annotated[bool, Parameter(help="Estimate time, memory and disk, and stop.")]
WRITER = "anthropic:MODEL, openai:MODEL or hf:MODEL"
CHAT = ChatOptions()
TRAIN, EVAL, DATA, SWEEP = TrainOptions(), EvalOptions(), DataOptions(), SweepOptions()


@app.command(sort_key=0)
def demo(
    *, out: Out = Path("runs/demo"), seed: Seed = 0, device: Device = None, as_json: Json = False
) -> None:
    """Find and score the features of distilgpt2, with nothing to choose."""
    show(unmix.demo(out, seed=seed, device=device), as_json)


@app.command(sort_key=1)
def run(
    model: Annotated[str, MODEL],
    /,
    *,
    text: Annotated[list[str], TEXT],
    out: Out,
    training: Train = TRAIN,
    data: Data = DATA,
    scoring: Eval = EVAL,
    asking: Asking = CHAT,
    seed: Seed = 0,
    dry_run: Trial = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Train, survey, evaluate and report."""
    options = vars(training) | vars(data) | vars(scoring) | vars(asking)
    show(
        unmix.run(model, text, out=out, seed=seed, dry_run=dry_run, device=device, **options),
        as_json,
    )


@app.command(sort_key=2)
def train(
    model: Annotated[str | None, MODEL] = None,
    /,
    *,
    text: Annotated[list[str] | None, TEXT] = None,
    out: Out,
    activations: Annotated[
        Path | None, Parameter(help="A .npy or .safetensors file, in place of a model and text.")
    ] = None,
    training: Train = TRAIN,
    data: Data = DATA,
    seed: Seed = 0,
    dry_run: Trial = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Train one dictionary and measure it on held-out text."""
    options = vars(training) | vars(data) | {"activations": activations}
    show(
        unmix.train(model, text, out=out, seed=seed, dry_run=dry_run, device=device, **options),
        as_json,
    )


@app.command(sort_key=3)
def survey(
    folder: Folder,
    /,
    *,
    text: Annotated[list[str] | None, TEXT] = None,
    tokens: Annotated[
        str | None, Parameter(help="Most tokens to read. Default: 1,000 a latent, if there are.")
    ] = None,
    column: Annotated[str | None, Parameter(help="The column that holds the text.")] = None,
    out: Annotated[Path | None, Parameter(help="A new run folder, for a second survey.")] = None,
    model: Moved = None,
    seed: Annotated[int | None, Parameter(help="Seeds the draw of examples. Default: 0.")] = None,
    dry_run: Trial = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Find what each latent fires on, by default in the training text."""
    found = unmix.survey(
        folder,
        text,
        tokens=tokens,
        column=column,
        out=out,
        model=model,
        seed=seed,
        dry_run=dry_run,
        device=device,
    )
    show(found, as_json)


@app.command(name="eval", sort_key=4)
def evaluate(
    folder: Folder,
    /,
    *,
    scoring: Eval = EVAL,
    asking: Asking = CHAT,
    misses: Annotated[
        bool,
        Parameter(help="Ask only a sample of what the latest eval got wrong: 20 of each kind."),
    ] = False,
    dry_run: DryRun = False,
    model: Moved = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Score how interpretable the latents are, beside a random dictionary."""
    options = vars(scoring) | vars(asking) | {"misses": misses, "dry_run": dry_run}
    show(unmix.evaluate(folder, model=model, seed=seed, device=device, **options), as_json)


@app.command(sort_key=5)
def report(
    folder: Folder,
    /,
    *,
    out: Annotated[
        Path | None, Parameter(help="The file to write. Default: DIR/report.html.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the report and feature browser, as one HTML file."""
    path = unmix.report(folder, out=out)
    print(json.dumps({"report": str(path)}) if as_json else path.as_uri())


@app.command(sort_key=6)
def features(
    folder: Folder,
    text: Annotated[str, Parameter(help="The text to look at.", allow_leading_hyphen=True)],
    /,
    *,
    contrast: Annotated[
        str | None, Parameter(help="A second text: list the latents that tell the two apart.")
    ] = None,
    top: Annotated[int, Parameter(help="Latents to list for each text.")] = 10,
    model: Moved = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Show which latents fire on a text, and where."""
    found = unmix.features(folder, text, contrast=contrast, top=top, model=model, device=device)
    show(found, as_json)


@app.command(sort_key=7)
def explain(
    folder: Folder,
    latents: Annotated[
        list[int] | None, Parameter(name="ID", help="Latents' numbers. Default: all.")
    ] = None,
    /,
    *,
    judge: Annotated[
        str, Parameter(help=f"Who labels: {WRITER}; local finds token rules.")
    ] = "local",
    itself: Annotated[
        bool, Parameter(name="--self", help="Let the run's own model explain each direction.")
    ] = False,
    asking: Asking = CHAT,
    dry_run: DryRun = False,
    model: Moved = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Label latents and score the labels, or let the model explain them itself."""
    shared: dict[str, Any] = {"model": model, "seed": seed, "device": device}
    if not itself:
        shared |= vars(asking) | {"judge": judge, "dry_run": dry_run}
    elif judge != "local" or dry_run:
        raise UnmixError("--self uses no judge, so leave out --judge and --dry-run.")
    show((unmix.self_explain if itself else unmix.explain)(folder, latents, **shared), as_json)


@app.command(sort_key=8)
def pairs(
    concepts: Annotated[list[str], Parameter(help="Concepts, or files that list them.")],
    /,
    *,
    judge: Annotated[str, Parameter(help=f"Who writes: {WRITER}.")],
    out: Annotated[Path, Parameter(help="The new .jsonl file.")],
    each: Annotated[int, Parameter(help="Pairs for each concept, up to 10.")] = 3,
    asking: Asking = CHAT,
    dry_run: DryRun = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Have a language model write sentence pairs for your own concepts, for eval's --pairs."""
    options: dict[str, Any] = vars(asking) | {"each": each, "dry_run": dry_run, "device": device}
    show(unmix.write_pairs(concepts, judge=judge, out=out, **options), as_json)


@app.command(sort_key=9)
def compare(
    model: Annotated[str, MODEL],
    /,
    *,
    text: Annotated[list[str], TEXT],
    out: Out,
    sweep: Sweep = SWEEP,
    data: Data = DATA,
    scoring: Eval = EVAL,
    asking: Asking = CHAT,
    seed: Seed = 0,
    dry_run: Trial = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Compare recipes at equal L0, with baselines and sanity checks of the scores."""
    options = vars(sweep) | vars(data) | vars(scoring) | vars(asking)
    show(
        unmix.compare(model, text, out=out, seed=seed, dry_run=dry_run, device=device, **options),
        as_json,
    )
