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
from itertools import islice
from typing import Any

import numpy as np

from unmix.core import store
from unmix.core.dictionary import ALL_PAIRS
from unmix.core.display import cell
from unmix.evals.misses import SecondLook
from unmix.evals.scores import Evaluation
from unmix.evals.trial import SHOWN
from unmix.explanations.labels import RULES, Labels
from unmix.explanations.selves import SelfExplanation
from unmix.surveys.survey import BANDS, Survey

SHARD = 128  # latents
INLINE = 2**14  # the most latents whose shards are inside the page; beyond, they are files
LEVELS = 2000
LISTED = 5  # tokens beside a latent in a list
SEPARATOR = "\x1f"  # between them: a browser reads one string much faster than a list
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
    """(name, packed JSON): the list of latents, what search reads, the misses, and the pages."""
    survey = found.surveys[0]
    latents, labels = range(survey.width), defaultdict(list)
    for one in found.labels:
        for label in one.labels:
            if label.text:
                scores = [cell(score, ".2f") for score in (label.detection, label.baseline)]
                labels[label.latent].append([label.text, one.author, *scores])
    explained = {latent: store.plain(one) for latent, one in found.explained.items()}
    fires_on = [survey.fires_on(latent) for latent in latents]
    index = {
        "shard": SHARD,
        "levels": LEVELS,
        "inline": survey.width <= INLINE,
        "roughNeighbours": survey.width > ALL_PAIRS,
        "tokens": survey.tokens,
        "pieces": survey.pieces,
        "counts": survey.counts.tolist(),
        "maximum": [_short(value) for value in survey.maximum.tolist()],
        "variety": list(map(len, fires_on)),
        "firesOn": [SEPARATOR.join(tokens[:LISTED]) for tokens in fires_on],
        "label": [labels[i][0][0] if labels[i] else "" for i in latents],
        "rules": RULES,
    }
    yield "index", _pack(index)
    meanings = [[text for text, *_ in labels[i]] for i in latents]
    for latent, said in found.explained.items():
        meanings[latent].append(said.text or "")
    yield (
        "search",
        _pack({"firesOn": fires_on, "promotes": survey.promoted.tolist(), "meanings": meanings}),
    )
    yield "misses", _pack(_misses(survey, found.evaluations[0]) if found.evaluations else {})
    for number, first in enumerate(latents[::SHARD]):
        own = latents[first : first + SHARD]
        yield (
            str(number),
            _pack(
                [_page(survey, i) | {"self": explained.get(i), "labels": labels[i]} for i in own]
            ),
        )


def _page(survey: Survey, latent: int) -> dict[str, Any]:
    kinds = [survey.top_slots(latent)[:SHOWN]]
    kinds += [survey.band_slots(latent, band, PER_BAND) for band in range(BANDS)]
    examples = iter(_examples(survey, latent, [slot for slots in kinds for slot in slots]))
    top, *bands = (list(islice(examples, len(slots))) for slots in kinds)
    return {
        "top": top,
        "bands": bands,
        "histogram": survey.histogram.numpy()[latent].tolist(),
        "binWidth": float(survey.bin_width.numpy()[latent]),
        "promotes": survey.promoted.numpy()[latent].tolist(),
        "neighbours": survey.neighbours.numpy()[latent].tolist(),
        "cosines": survey.cosines.numpy()[latent].astype(float).round(3).tolist(),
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
                "examples": [_examples(survey, i, survey.top_slots(i)[:4]) for i in trial.latents],
            }
            for trial, verdict in random.Random(0).sample(wrong, min(MISSES, len(wrong)))
        ]
    return found


def _examples(survey: Survey, latent: int, slots: list[int]) -> list[Any]:
    """For each, its pieces' numbers and its activations in `LEVELS` of the latent's maximum."""
    levels = np.ceil(survey.strengths.numpy()[latent, slots].astype(float) * LEVELS).astype(int)
    return list(zip(survey.windows.numpy()[latent, slots].tolist(), levels.tolist(), strict=True))


def _short(value: float) -> float:
    return float(f"{value:.3g}")


def as_script(name: str, packed: str) -> str:
    """A page that is opened from disk may load scripts, but may not fetch data."""
    return f'arrived("{name}", "{packed}");\n'


def _pack(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 3, mtime=0)).decode()
