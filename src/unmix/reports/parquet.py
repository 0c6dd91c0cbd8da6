"""A run's latents as Parquet tables. docs/formats.md lists the columns."""

import glob
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb

from unmix.core.display import track
from unmix.explanations.labels import Labels
from unmix.surveys.survey import BANDS, Survey

_SCORES = [f"{score}{end}" for score in ("detection", "baseline") for end in ("", "_low", "_high")]
COLUMNS = {
    "features": {
        "latent": "INT",
        "count": "BIGINT",
        "frequency": "DOUBLE",
        "maximum": "FLOAT",
        "fires_on": "TEXT[]",
        "promotes": "TEXT[]",
        "neighbours": "INT[]",
        "cosines": "FLOAT[]",
        "histogram": "BIGINT[]",
        "bin_width": "FLOAT",
    },
    "labels": {"latent": "INT", "author": "TEXT", "label": "TEXT"}
    | dict.fromkeys(_SCORES, "DOUBLE"),
    "examples": {
        "latent": "INT",
        "kind": "TEXT",
        "peak": "FLOAT",
        "text": "TEXT",
        "tokens": "TEXT[]",
        "activations": "FLOAT[]",
    },
}


def write(survey: Survey, labels: Sequence[Labels], folder: Path) -> None:
    """Rows go through a file of JSON Lines, so that no table is ever held in memory."""
    tables = {
        "features": _features(survey),
        "labels": _labels(labels),
        "examples": _examples(survey),
    }
    scratch = folder.resolve() / "rows.jsonl"
    for name, rows in tables.items():
        with scratch.open("w", encoding="utf-8") as file:
            for row in rows:
                print(json.dumps(dict(zip(COLUMNS[name], row, strict=True))), file=file)
        try:
            with duckdb.connect() as db:
                source = glob.escape(str(scratch))
                table = db.read_json(source, columns=COLUMNS[name], format="newline_delimited")
                table.write_parquet(str(folder / f"{name}.parquet"))
        except duckdb.IOException as error:
            raise OSError(str(error)) from error
    scratch.unlink()


def _features(survey: Survey) -> Iterator[tuple[Any, ...]]:
    for i, count in enumerate(survey.counts.tolist()):
        sizes = count, count / survey.tokens, float(survey.maximum[i])
        lists = (
            table[i].tolist() for table in (survey.neighbours, survey.cosines, survey.histogram)
        )
        yield i, *sizes, survey.fires_on(i), survey.promotes(i), *lists, float(survey.bin_width[i])


def _labels(sets: Sequence[Labels]) -> Iterator[tuple[Any, ...]]:
    for labels in sets:
        for one in labels.labels:
            both = (
                (s.value, s.low, s.high) if s else [None] * 3 for s in (one.detection, one.baseline)
            )
            if one.text:
                yield one.latent, labels.author, one.text, *(x for score in both for x in score)


def _examples(survey: Survey) -> Iterator[tuple[Any, ...]]:
    for i in track(range(survey.width), "Writing examples", survey.width):
        kinds = {"top": survey.top(i)} | {f"band {b}": survey.band(i, b) for b in range(BANDS)}
        for kind, examples in kinds.items():
            for one in examples:
                yield (
                    i,
                    kind,
                    max(one.activations, default=0),
                    one.text,
                    one.tokens,
                    one.activations,
                )
