"""The feature browser's data, in compressed shards that the page opens when it needs them.

Shards are base64, so no corpus text is ever parsed as HTML.
"""

import base64
import gzip
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unmix.core import store
from unmix.core.display import cell
from unmix.core.example import Example
from unmix.evals.misses import SecondLook
from unmix.evals.scores import Evaluation
from unmix.evals.trial import SHOWN
from unmix.explanations.labels import RULES, Labels
from unmix.explanations.selves import SelfExplanation
from unmix.surveys.survey import BANDS, Survey

SHARD = 128  # latents
PER_BAND = 4
MISSES = 6  # for each eval


@dataclass(frozen=True)
class Findings:
    """`surveys` is empty, or the dictionary's and the baseline's. First entries lead."""

    surveys: Sequence[Survey]
    evaluations: Sequence[Evaluation]
    second_looks: Sequence[SecondLook]
    labels: Sequence[Labels]
    explained: Mapping[int, SelfExplanation]


def shards(found: Findings) -> Iterator[tuple[str, str]]:
    """(name, packed JSON): the list of latents, the judge's misses, then the latents' pages."""
    survey = found.surveys[0]
    latents, labels = range(survey.width), defaultdict(list)
    for one in found.labels:
        for label in one.labels:
            if label.text:
                scores = [cell(score, ".2f") for score in (label.detection, label.baseline)]
                labels[label.latent].append([label.text, one.author, *scores])
    explained = {latent: store.plain(one) for latent, one in found.explained.items()}
    index = {
        "shard": SHARD,
        "tokens": survey.tokens,
        "counts": survey.counts.tolist(),
        "maximum": [_short(value) for value in survey.maximum.tolist()],
        "firesOn": [survey.fires_on(latent) for latent in latents],
        "promotes": [survey.promotes(latent) for latent in latents],
        "labels": labels,
        "rules": RULES,
        "said": {latent: one.text for latent, one in found.explained.items()},
    }
    yield "index", _pack(index)
    yield "misses", _pack(_misses(survey, found.evaluations[0]) if found.evaluations else {})
    for number, first in enumerate(latents[::SHARD]):
        own = latents[first : first + SHARD]
        yield str(number), _pack([_page(survey, i) | {"self": explained.get(i)} for i in own])


def _page(survey: Survey, latent: int) -> dict[str, Any]:
    bands = [survey.band(latent, band, PER_BAND) for band in range(BANDS)]
    return {
        "top": [_example(example) for example in survey.top(latent, SHOWN)],
        "bands": [[_example(example) for example in band] for band in bands],
        "histogram": survey.histogram[latent].tolist(),
        "binWidth": float(survey.bin_width[latent]),
        "neighbours": survey.neighbours[latent].tolist(),
        "cosines": [_short(value) for value in survey.cosines[latent].tolist()],
    }


def _misses(survey: Survey, evaluation: Evaluation) -> dict[str, Any]:
    """A random few for each eval."""
    found = {}
    for name, task in evaluation.tasks.items():
        wrong = task.misses()
        found[name] = [
            vars(trial)
            | {
                "reason": verdict.reason,
                "examples": [[_example(e) for e in survey.top(i, 4)] for i in trial.latents],
            }
            for trial, verdict in random.Random(0).sample(wrong, min(MISSES, len(wrong)))
        ]
    return found


def _example(example: Example) -> list[Any]:
    return [example.tokens, [_short(value) if value else 0 for value in example.activations]]


def _short(value: float) -> float:
    return float(f"{value:.3g}")


def _pack(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 5, mtime=0)).decode()
