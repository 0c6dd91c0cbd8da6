"""A probe with a threshold: it flags whole texts, or tokens as the model reads and writes them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmix.core import store
from unmix.core.display import Result, Table
from unmix.core.edits import Edit, Places
from unmix.core.errors import UnmixError
from unmix.core.site import Site
from unmix.inputs.labelled import as_chat, as_document
from unmix.inputs.model import Model
from unmix.inputs.pooling import Encoded, View, widths
from unmix.probes.classifier import log_odds
from unmix.probes.probe import Probe, as_list

FILE = "monitor.json"
AT_ONCE = 1024  # texts that a scan holds, to sort them by length


@dataclass(frozen=True)
class Scorer:
    """A text's score: the log-odds of the positive class, or the highest of its tokens'."""

    probe: Probe
    positive: int
    per_token: bool

    def __call__(self, model: Model, encoded: Encoded) -> np.ndarray:
        view = self.probe.view(model)
        if not self.per_token:
            return encoded.read(model, view, self.of_vectors).cpu().numpy()
        found = np.empty(len(encoded.ids), np.float32)
        with encoded.reading(model, "Reading") as advance:
            for batch in encoded.batches(model, 4 * sum(widths(model, [view])), share=False):
                tokens, texts = batch.tokens, batch.texts
                scores = Watch(self, view).add(model.capture(tokens, view.site), tokens.content)
                found[advance(torch.from_numpy(texts)).numpy()] = scores.amax(1).cpu().numpy()
        return found

    def of_vectors(self, x: Tensor) -> Tensor:
        scores = log_odds(self.probe.classifier(x), self.positive)
        if scores.isnan().any():
            raise UnmixError("The model gives NaN, so there is no score. Load it in float32.")
        return scores


@dataclass(eq=False)
class Watch(Edit):
    """Changes nothing, and scores each token: what the probe makes of the text up to there."""

    scorer: Scorer
    view: View
    scores: list[Tensor] = field(default_factory=list)
    pooled: Tensor | None = None  # the sum or maximum so far
    seen: Tensor | int = 0

    @property
    def where(self) -> Site:
        return self.view.site

    def __call__(self, h: Tensor, at: Places) -> Tensor:
        self.scores.append(self.add(h, at.content))
        return h

    def add(self, h: Tensor, content: Tensor) -> Tensor:
        """Scores [text, position] for the next tokens; −∞ where they are not content."""
        x, kept = self.view.per_token(h), content[..., None]
        if self.view.pooling == "mean":
            sums = x.where(kept, 0).cumsum(1) + (0 if self.pooled is None else self.pooled)
            counts = kept.cumsum(1) + self.seen
            x, self.pooled, self.seen = sums / counts.clamp(min=1), sums[:, -1:], counts[:, -1:]
        elif self.view.pooling == "max":
            x = x.where(kept, -torch.inf).cummax(1).values
            x = x if self.pooled is None else x.maximum(self.pooled)
            self.pooled = x[:, -1:]
        return self.scorer.of_vectors(x.where(kept, 0)).where(content, -torch.inf)


@dataclass(frozen=True)
class Calibration:
    """`longest` is the most tokens in any of the `negatives` that set the threshold."""

    positive: str
    threshold: float
    rate: float
    confidence: float | None
    per_token: bool
    negatives: int
    longest: int

    def __str__(self) -> str:
        how = f"with {100 * self.confidence:g}% confidence" if self.confidence else "on average"
        what = "A text with a token" if self.per_token else "A text"
        return (
            f"{what} that scores above {self.threshold:.3g} is flagged as '{self.positive}'. On "
            f"text like the {self.negatives:,} negatives that set this threshold, the "
            f"false-positive rate is at most {100 * self.rate:g}%, {how}."
        )


@dataclass(frozen=True)
class Scored:
    """A text that cannot be read has no score, and a `problem`. So has one that was cut."""

    text: Any
    score: float | None
    flagged: bool | None
    problem: str | None = None


@dataclass(frozen=True, repr=False)
class Watched(Result):
    """A prompt's tokens and then the generated ones, each with its score."""

    text: str
    tokens: list[str]
    scores: list[float]
    prompt_tokens: int
    threshold: float
    flagged: bool
    first_flagged: int | None
    notes: list[str]

    def tables(self) -> list[Table]:
        rows = [
            [
                "prompt" * (i < self.prompt_tokens),
                repr(token),
                f"{score:.2f}",
                "flagged" * (score > self.threshold),
            ]
            for i, (token, score) in enumerate(zip(self.tokens, self.scores, strict=True))
        ]
        title = f"{'Flagged' if self.flagged else 'Not flagged'}: {self.text!r}"
        return [Table(title, ["", "Token", "Score", ""], rows, self.notes)]


@dataclass(frozen=True, eq=False)
class Monitor:
    probe: Probe
    calibration: Calibration

    @classmethod
    def load(cls, folder: str | Path, device: str | torch.device | None = None) -> "Monitor":
        probe, file = Probe.load(folder, device), Path(folder).expanduser() / FILE
        if not file.exists():
            raise UnmixError(
                f"{folder} has no threshold yet. Give a false-positive rate, as in --rate 0.05."
            )
        return cls(probe, store.load_json(file, Calibration))

    @property
    def threshold(self) -> float:
        return self.calibration.threshold

    @property
    def scorer(self) -> Scorer:
        positive = self.probe.number(self.calibration.positive)
        return Scorer(self.probe, positive, self.calibration.per_token)

    def scan(self, model: Model, texts: Iterable[Any]) -> Iterator[Scored]:
        """A result for every text, in order. Memory does not grow with their number."""
        left = iter(as_list(texts) if isinstance(texts, str | list) else texts)
        while some := [as_document(text) for text in islice(left, AT_ONCE)]:
            read = list(map(as_chat, some)) if self.probe.fitted.chats else some
            encoded = Encoded.of_texts(model, read, self.probe.fitted.context)
            problems = encoded.problems(model)
            readable = np.array([i not in problems for i in range(len(some))])
            scores = iter(self.scorer(model, encoded.only(readable)) if readable.any() else ())
            for i, text in enumerate(some):
                if i in problems:
                    yield Scored(text, None, None, problems[i] if text else "is empty")
                else:
                    cut = (
                        f"was cut to {self.probe.fitted.context} tokens" if encoded.cut[i] else None
                    )
                    yield Scored(text, score := float(next(scores)), score > self.threshold, cut)

    def generate(
        self,
        model: Model,
        prompt: Any,
        *,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        seed: int = 0,
        stop: bool = False,
    ) -> Watched:
        """Continue a text or chat, scoring each token in the forward pass that reads it.

        `stop` ends the text at the first flagged token.
        """
        if not self.calibration.per_token:
            raise UnmixError(
                "This threshold is for whole texts, and some token of a negative would pass it too "
                "often. Calibrate another with --per-token."
            )
        prompt = as_chat(prompt) if self.probe.fitted.chats else prompt
        tokens = model.tokenize(prompt, for_generation=True)
        if len(tokens.ids) != 1 or not tokens.content.any():
            raise UnmixError("Give one prompt, with some text in it.")
        watch = Watch(self.scorer, self.probe.view(model))

        def flagged() -> Tensor:
            return (watch.scores[-1] > self.threshold).any(1)

        # A token is scored when it is read, so one more is drawn than is kept.
        with model.edit(watch):
            options = max_new_tokens + 1, temperature, seed, flagged if stop else None
            (new,) = model.continue_ids(tokens, *options)
        scores = torch.cat(watch.scores, 1)[0].tolist()
        ids = (tokens.ids[0].tolist() + new)[: len(scores)]
        read = [i for i, score in enumerate(scores) if score > -np.inf]
        scores, pieces = [scores[i] for i in read], model.tokenizer.pieces([ids[i] for i in read])
        first = next((i for i, score in enumerate(scores) if score > self.threshold), None)
        notes = [str(self.calibration)]
        if len(scores) > self.calibration.longest:
            notes.append(
                f"No negative was longer than {self.calibration.longest:,} tokens. Longer texts "
                "have more chances to be flagged, so the rate need not hold for this one."
            )
        text, given = model.tokenizer.text(ids[tokens.ids.shape[1] :]), int(tokens.content.sum())
        return Watched(text, pieces, scores, given, self.threshold, first is not None, first, notes)
