"""The commands that find edits and use them."""

from typing import Annotated, Any

from cyclopts import Parameter

import unmix
from unmix.chat.options import ChatOptions
from unmix.cli.app import MODEL, Asking, Device, Flat, Json, NewOut, Seed, app, show
from unmix.studies.options import SamplingOptions
from unmix.studies.steer_options import EffectOptions, SourceOptions, SteerOptions

SAVED = "A folder of steer or probe, a run's with --latent, an edit's file, or FILE.py:NAME."
Sampling = Annotated[SamplingOptions, Flat]
Latent = Annotated[int | None, Parameter(help="The latent to clamp, if it is a run's folder.")]
Positive = Annotated[str | None, Parameter(help="The class to steer towards, if it is a probe's.")]
Chat = Annotated[
    bool | None,
    Parameter(
        negative="--no-chat",
        help="Put each prompt as a user's turn. Default: if it has a template.",
    ),
]
Strength = Annotated[
    float, Parameter(help="In multiples of the saved strength, or of a latent's maximum.")
]
SOURCE, EFFECT, STEER = SourceOptions(), EffectOptions(), SteerOptions()
SAMPLING, CHAT = SamplingOptions(), ChatOptions()


@app.command(sort_key=12)
def steer(
    model: Annotated[str, MODEL],
    /,
    *,
    source: Annotated[SourceOptions, Parameter(name="*", group="The direction")] = SOURCE,
    effect: Annotated[EffectOptions, Parameter(name="*", group="The effect")] = EFFECT,
    column: Annotated[str | None, Parameter(help="The column that holds the text.")] = None,
    label: Annotated[str | None, Parameter(help="The column that holds the label.")] = None,
    steering: Annotated[SteerOptions, Flat] = STEER,
    chat: Chat = None,
    sampling: Sampling = SAMPLING,
    asking: Asking = CHAT,
    out: NewOut = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Find the strongest steering within a budget, and compare it with a null and a prompt."""
    options = vars(source) | vars(effect) | vars(steering) | vars(sampling) | vars(asking)
    options |= {"column": column, "label": label, "chat": chat}
    show(unmix.steer(model, out=out, seed=seed, device=device, **options), as_json)


@app.command(sort_key=13)
def generate(
    model: Annotated[str, MODEL],
    prompts: Annotated[list[str], Parameter(name="PROMPT", help="Texts to continue, or to ask.")],
    /,
    *,
    edit: Annotated[list[str], Parameter(help=f"{SAVED} Several act together.")],
    latent: Latent = None,
    positive: Positive = None,
    strength: Strength = 1.0,
    ablate: Annotated[bool, Parameter(help="Remove the direction everywhere instead.")] = False,
    positions: Annotated[str, Parameter(help="Limit it to the reply or the prompt.")] = "all",
    samples: Annotated[int, Parameter(help="Samples for each prompt.")] = 1,
    chat: Chat = None,
    sampling: Sampling = SAMPLING,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Sample with saved edits or a clamped feature, beside the unedited text."""
    options: dict[str, Any] = {"latent": latent, "positive": positive, "strength": strength}
    options |= {"ablate": ablate, "positions": positions, "samples": samples, "chat": chat}
    options |= vars(sampling)
    show(unmix.generate(model, prompts, edit=edit, seed=seed, device=device, **options), as_json)
