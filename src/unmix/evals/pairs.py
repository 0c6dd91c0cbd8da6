"""Sentence pairs for the contrastive eval: the ones that ship with unmix, or the user's."""

from dataclasses import dataclass
from pathlib import Path

from unmix.core.errors import UnmixError
from unmix.inputs import files

BUILT_IN = Path(__file__).with_name("pairs.jsonl")  # model-written
MAX_PAIRS = 100_000
MAX_LENGTH = 1000  # characters in a sentence


@dataclass(frozen=True)
class Pair:
    """`positive` has the concept; `negative` lacks it and is otherwise as alike as can be."""

    concept: str
    positive: str
    negative: str


def read_pairs(path: str | Path | None = None) -> list[Pair]:
    """A table with columns `positive`, `negative` and, to group rows, `concept`."""
    path = Path(path).expanduser() if path else BUILT_IN

    choose = files.columns(path, ["positive", "negative"], ["concept"])
    pairs: dict[Pair, None] = {}
    for number, row in enumerate(files.read_rows(path, choose), 1):
        cells = (row.get(name) for name in ("positive", "negative", "concept"))
        positive, negative, concept = ("" if cell is None else str(cell).strip() for cell in cells)
        if not (positive or negative or concept):
            continue
        if not positive or not negative or positive == negative:
            raise UnmixError(f"{path}, row {number}: a pair needs two different sentences.")
        if max(len(positive), len(negative)) > MAX_LENGTH:
            raise UnmixError(f"{path}, row {number}: a sentence is over {MAX_LENGTH} characters.")
        pairs[Pair(concept.lower() or positive, positive, negative)] = None
        if len(pairs) > MAX_PAIRS:
            raise UnmixError(f"{path} has over {MAX_PAIRS:,} pairs. Keep a sample of them.")
    if not pairs:
        raise UnmixError(f"{path} is empty: it holds no pairs.")
    return list(pairs)
