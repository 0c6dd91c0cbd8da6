"""A judge that needs no key: it compares tokens in a small text encoder. It does not reason.

A token is described by its own vector, the previous token's, and its text's mean. A feature is
the mean description of its examples' tokens, weighted by activation. A token's match to a feature
is their dot product, standardised against ordinary text so that features which resemble
everything gain nothing. The option whose text has the best matches wins.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.core.display import progress
from unmix.core.example import Example
from unmix.inputs.model import Model
from unmix.inputs.tokenizer import Tokens
from unmix.judges.question import Feature, Judge, Question, Verdict

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
SITE = "encoder.layer.1"
SHARES = (0.6, 0.2, 0.2)  # of a description: the token, the one before, the whole text
SOFTNESS = 0.5  # of the maximum over a text's tokens, in standard deviations
REFERENCE = Path(__file__).with_name("reference.txt")  # ordinary text, model-written


class LocalJudge(Judge):
    name = "local"
    description = (
        "The local judge matches tokens with a small text encoder. It is not a language model "
        "judge, and its scores are not comparable with one's."
    )
    symmetric = True

    def __init__(self, device: torch.device) -> None:
        self.encoder = Model.load(ENCODER, revision=REVISION, device=device)
        lines = [line.replace("\\n", "\n") for line in REFERENCE.read_text("utf-8").splitlines()]
        read = list(self._read(lines))
        self.centre = torch.cat([vectors for vectors, _ in read]).mean(0)
        self.reference = torch.cat([self._describe(vectors) for vectors, _ in read])

    @classmethod
    def on(cls, device: torch.device) -> Judge:
        return cls(device)

    def __call__(self, questions: Sequence[Question]) -> list[Verdict]:
        learned: dict[Feature, tuple[Tensor, float]] = {}
        verdicts = []
        with progress("Judging", len(questions)) as advance:
            for start in range(0, len(questions), 64):
                batch = questions[start : start + 64]
                new = list({f: None for q in batch for f in q.features if f not in learned})
                learned |= zip(new, self._learn(new), strict=True)
                texts = [text for question in batch for text in question.texts]
                read = dict(zip(texts, self._read(texts), strict=True))
                for question in batch:
                    options = question.options
                    matches = [self._match(*learned[f], text, *read[text]) for f, text in options]
                    # A tie is a guess. Option 1 is right half of the time, so it scores chance.
                    choice = 1 if matches[0][0] >= matches[1][0] else 2
                    reasons = (f"Option {i} {why}." for i, (_, why) in enumerate(matches, 1))
                    verdicts.append(Verdict(choice, " ".join(reasons)))
                advance(len(batch))
        return verdicts

    def _learn(self, features: list[Feature]) -> Iterator[tuple[Tensor, float]]:
        """For each feature, w and b such that description · w + b is a standardised match."""
        read = self._read([example.text for feature in features for example in feature])
        typical = torch.zeros(len(features), self.reference.shape[1])
        for total, feature in zip(typical, features, strict=True):
            for example, (vectors, spans) in zip(feature, read, strict=False):
                total += _weights(example, spans) @ self._describe(vectors)
        matches = typical @ self.reference.T
        for total, row in zip(typical, matches, strict=True):
            spread = row.std().clamp(min=1e-9)
            yield total / spread, float(-row.mean() / spread)

    def _match(
        self, w: Tensor, b: float, text: str, vectors: Tensor, spans: np.ndarray
    ) -> tuple[float, str]:
        if not len(vectors):
            return 0.0, "has no words"
        matches = self._describe(vectors) @ w + b
        score = SOFTNESS * float((matches / SOFTNESS).logsumexp(0))
        start, end = spans[int(matches.argmax())]
        return score, f"matches with {score:.1f}, best at {text[start:end]!r}"

    def _describe(self, vectors: Tensor) -> Tensor:
        own = F.normalize(vectors - self.centre, dim=1)
        previous = F.pad(own, (0, 0, 1, 0))[:-1]
        whole = F.normalize(own.sum(0), dim=0).expand_as(own)
        parts = zip((own, previous, whole), SHARES, strict=True)
        return torch.cat([part * share**0.5 for part, share in parts], 1)

    def _read(self, texts: list[str]) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Each text's token vectors and their character spans, without CLS and SEP."""
        if not texts:
            return iter(())
        # The encoder ignores white space, so give line breaks and indentation a symbol.
        marked = [re.sub(r"(?<= ) (?! )", "§", text.replace("\n", "¶")) for text in texts]
        found = self.encoder.tokenizer.wrapped(marked, truncation=True, return_offsets_mapping=True)
        ids, spans, read = found["input_ids"], found["offset_mapping"], {}
        by_length = sorted(range(len(texts)), key=lambda i: len(ids[i]))  # for less padding
        for start in range(0, len(texts), 64):
            rows = by_length[start : start + 64]
            padded = np.full((len(rows), len(ids[rows[-1]])), -1)
            for row, i in zip(padded, rows, strict=True):
                row[: len(ids[i])] = ids[i]
            batch = torch.from_numpy(padded)
            tokens = Tokens(batch.clamp(min=0), batch >= 0, batch >= 0)
            for h, i in zip(self.encoder.capture(tokens, SITE, fast=True).cpu(), rows, strict=True):
                read[i] = h[1 : len(ids[i]) - 1], np.array(spans[i])[1:-1]
        return (read[i] for i in range(len(texts)))


def _weights(example: Example, spans: np.ndarray) -> Tensor:
    """Each activation, over the example's peak, on the encoder token where its own token ends."""
    weights = np.zeros(len(spans), np.float32)
    if len(spans):
        last = np.cumsum([len(token) for token in example.tokens]) - 1
        owners = np.maximum(spans[:, 0].searchsorted(last, "right") - 1, 0)
        np.maximum.at(weights, owners, example.activations)
    return torch.from_numpy(weights / max(weights.max(initial=0), 1e-30))
