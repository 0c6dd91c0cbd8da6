"""The feature browser's data, in compressed shards that the page opens when it needs them.

Shards are base64, so no corpus text is ever parsed as HTML.
"""

import base64
import gzip
import json
import random
from collections.abc import Iterator
from typing import Any

from unmix.core.example import Example
from unmix.evals.scores import Evaluation
from unmix.evals.trial import SHOWN
from unmix.surveys.survey import BANDS, Survey

SHARD = 128  # latents
PER_BAND = 4
MISSES = 6  # for each eval


def shards(survey: Survey, evaluation: Evaluation | None) -> Iterator[tuple[str, str]]:
    """(name, packed JSON): the list of latents, the judge's misses, then the latents' pages."""
    latents = range(survey.width)
    index = {
        "shard": SHARD,
        "tokens": survey.tokens,
        "counts": survey.counts.tolist(),
        "maximum": [_short(value) for value in survey.maximum.tolist()],
        "firesOn": [survey.fires_on(latent) for latent in latents],
        "promotes": [survey.promotes(latent) for latent in latents],
    }
    yield "index", _pack(index)
    yield "misses", _pack(_misses(survey, evaluation) if evaluation else {})
    for number, first in enumerate(latents[::SHARD]):
        yield str(number), _pack([_page(survey, i) for i in latents[first : first + SHARD]])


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
        wrong = [(t, v) for t, v in task.answered() if t.answer != v.choice]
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
