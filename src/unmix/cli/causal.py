"""The commands that test what a model uses."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import unmix
from unmix.chat.options import ChatOptions
from unmix.cli.app import MODEL, Asking, Device, Flat, Folder, Json, Moved, NewOut, Seed, app, show
from unmix.studies.causal_options import AuditOptions, DirectionOptions, PatchOptions
from unmix.studies.probe_options import ColumnOptions
from unmix.studies.steer_options import EffectOptions

Given = Annotated[DirectionOptions, Flat]
GIVEN, PATCH, AUDIT = DirectionOptions(), PatchOptions(), AuditOptions()
COLUMNS, EFFECT, CHAT = ColumnOptions(), EffectOptions(), ChatOptions()


@app.command(sort_key=15)
def patch(
    model: Annotated[str, MODEL],
    /,
    *,
    patching: Annotated[PatchOptions, Flat] = PATCH,
    given: Given = GIVEN,
    out: NewOut = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Find where the difference between two prompts matters, by swapping activations."""
    options = vars(patching) | vars(given)
    show(unmix.patch(model, out=out, seed=seed, device=device, **options), as_json)


@app.command(sort_key=16)
def attribute(
    folder: Folder,
    prompt: Annotated[str | None, Parameter(help="The text before the output.")] = None,
    /,
    *,
    answer: Annotated[
        str | None, Parameter(help="The output. Default: the likeliest token.")
    ] = None,
    against: Annotated[
        str | None, Parameter(help="What to set it against. Default: the mean logit.")
    ] = None,
    pairs: Annotated[
        Path | None, Parameter(help="In place of a prompt, the base prompts of a table for patch.")
    ] = None,
    top: Annotated[int, Parameter(help="Latents to list and ablate.")] = 10,
    chat: Annotated[bool, Parameter(help="Put the prompt as a user's turn.")] = False,
    out: NewOut = None,
    model: Moved = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Find the latents that cause an output, and check them by ablation."""
    options: dict[str, Any] = {"answer": answer, "against": against, "pairs": pairs, "top": top}
    options |= {"chat": chat, "model": model, "seed": seed, "device": device}
    show(unmix.attribute(folder, prompt, out=out, **options), as_json)


@app.command(sort_key=17)
def audit(
    model: Annotated[str, MODEL],
    /,
    *,
    auditing: Annotated[AuditOptions, Flat] = AUDIT,
    given: Given = GIVEN,
    columns: Annotated[ColumnOptions, Flat] = COLUMNS,
    effect: Annotated[EffectOptions, Parameter(name="*", group="To steer free text")] = EFFECT,
    asking: Asking = CHAT,
    out: NewOut = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Put all the evidence about a concept or a direction on one page, and say what it supports."""
    options = vars(auditing) | vars(given) | vars(columns) | vars(effect) | vars(asking)
    show(unmix.audit(model, out=out, seed=seed, device=device, **options), as_json)
