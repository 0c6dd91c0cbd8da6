"""`unmix features`: which latents fire on a text, and where."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from unmix.core.dictionary import Dictionary
from unmix.core.display import Result, Table, cell
from unmix.core.errors import UnmixError
from unmix.core.example import Example
from unmix.core.options import count
from unmix.inputs.model import Model
from unmix.studies.folder import Device, RunFolder
from unmix.studies.options import MAX_WIDTH


@dataclass(frozen=True)
class Firing:
    """A latent's peak on text 1 or 2. `strength` is that over its maximum in the survey."""

    latent: int
    text: int
    position: int
    activation: float
    other: float | None  # its peak on the other text, when there are two
    strength: float | None
    example: Example
    fires_on: list[str]
    link: str | None


@dataclass(frozen=True, repr=False)
class Features(Result):
    texts: list[str]
    features: list[Firing]
    notes: list[str]

    def tables(self) -> list[Table]:
        two, tables = len(self.texts) == 2, []
        for number, text in enumerate(self.texts, 1):
            rows = [
                [
                    str(f.latent),
                    f"{f.activation:.3g}" + (f" vs {f.other:.3g}" if two else ""),
                    cell(f.strength, ".0%"),
                    f.example.around_peak(3),
                    " ".join(map(repr, f.fires_on)),
                ]
                for f in self.features
                if f.text == number
            ]
            title = f"{'Stronger on' if two else 'Features of'} {text[:80]!r}"
            columns = ["Latent", "Peak", "Of max", "Where", "Usually fires on"]
            notes = ["None."] * (not rows) + self.notes * (number == len(self.texts))
            tables.append(Table(title, columns, rows, notes))
        return tables


def features(
    folder: str | Path,
    text: str,
    *,
    contrast: str | None = None,
    top: int = 10,
    model: str | Path | Model | None = None,
    device: Device = None,
) -> Features:
    """The `top` latents on a text; with `contrast`, those that differ most, for each text."""
    run, top = RunFolder(folder), count(top, "top", MAX_WIDTH)
    texts = [text] if contrast is None else [text, contrast]
    if not all(texts):
        raise UnmixError("The text is empty.")
    model = run.load_model(model, device)
    dictionary = Dictionary.load(run.path, model.device)
    survey = run.load_survey()
    read = [_read(model, dictionary, one) for one in texts]
    peaks = [codes.amax(0) for _, codes, _ in read]

    found = []
    for i, (pieces, codes, _) in enumerate(read):
        other = peaks[1 - i] if contrast else torch.zeros_like(peaks[i])
        lead, latents = (peaks[i] - other).topk(min(top, dictionary.width))
        # Two texts that share a beginning give the same activations there, up to rounding.
        for latent in latents[lead > 1e-3 * peaks[i][latents]].tolist():
            values = codes[:, latent]
            most = float(survey.maximum[latent]) if survey else 0
            example = Example.of(zip(pieces, values.tolist(), strict=True))
            found.append(
                Firing(
                    latent=latent,
                    text=i + 1,
                    position=example.peak,
                    activation=float(values.max()),
                    other=float(other[latent]) if contrast else None,
                    strength=float(values.max()) / most if most else None,
                    example=example,
                    fires_on=survey.fires_on(latent)[:3] if survey else [],
                    link=run.link(latent),
                )
            )
    notes = [note for *_, some in read for note in some]
    if not found:
        notes.append("No latent tells these texts apart." if contrast else "No latent fires here.")
    elif found[0].link:
        notes.append(f"Each latent has a page, such as {found[0].link}")
    return Features(texts, found, list(dict.fromkeys(notes)))


def _read(model: Model, dictionary: Dictionary, text: str) -> tuple[list[str], Tensor, list[str]]:
    """The text's pieces, their dense codes, and notes. Outliers get no codes."""
    tokens = model.tokenize(text)
    if not tokens.content.any():
        raise UnmixError(f"{text!r} has no tokens to look at.")
    h = model.capture(tokens, dictionary.site)[tokens.content]
    usual, notes = dictionary.origin.usual(h), []
    if not usual.all():
        notes.append(f"Left out {int((~usual).sum())} token(s) with an outlying norm.")
    if (context := dictionary.origin.context) and len(h) > context:
        notes.append(f"The dictionary was trained on {context} tokens at a time; this is longer.")
    codes = dictionary.encode(h).to_dense() * usual[:, None]
    return model.tokenizer.pieces(tokens.ids[tokens.content].tolist()), codes.cpu(), notes
