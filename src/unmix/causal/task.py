"""Pairs of prompts with their answers: what an interchange is run on."""

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from unmix.core.errors import UnmixError
from unmix.inputs import files
from unmix.inputs.label_files import existing
from unmix.inputs.labelled import LETTER, as_document
from unmix.steering.material import Style

MAX_PAIRS = 100_000


class Interchange(NamedTuple):
    """A patch runs `base` with activations from `source`, and works if the answer follows."""

    base: str
    source: str
    base_answer: str
    source_answer: str


def read_interchanges(given: Any) -> list[Interchange]:
    """From a table or a list of tuples. An answer keeps a space at its start."""
    name = "The pairs"
    if isinstance(given, str | Path):
        path = existing(given)
        given, name = _rows(path), path.name
    found: dict[Interchange, None] = {}
    for number, row in enumerate(given, 1):
        whole = isinstance(row, tuple | list) and len(row) == 4 and all(map(as_document, row))
        if not whole or row[0] == row[1] or as_document(row[2]) == as_document(row[3]):
            raise UnmixError(
                f"{name}, row {number:,}, is {row!r:.100}\n"
                "A pair needs two different prompts, and a different answer for each."
            )
        found[Interchange(*map(str, row))] = None
        if number > MAX_PAIRS:
            raise UnmixError(f"{name} has over {MAX_PAIRS:,} rows. Give a sample.")
    if not found:
        raise UnmixError(f"{name} is empty: there is nothing to patch.")
    return list(found)


def _rows(path: Path) -> Iterator[tuple[Any, ...]]:
    for row in files.read_rows(path, files.columns(path, Interchange._fields)):
        given = list(row.values())
        if any(cells := [str(as_document(cell)) for cell in given]):
            spaces = [" " * str(cell).startswith(" ") for cell in given[2:]]
            yield *cells[:2], *map(operator.add, spaces, cells[2:])


def halves(pairs: Sequence[Interchange], seed: int) -> list[list[Interchange]]:
    """Pairs to learn from and pairs to test on, with no prompt in both."""
    prompts = {text: i for i, text in enumerate({p: 0 for pair in pairs for p in pair[:2]})}
    bases, sources = np.array([[prompts[p] for p in pair[:2]] for pair in pairs]).T
    graph = coo_array((np.ones(len(pairs)), (bases, sources)), shape=(len(prompts),) * 2)
    linked, found = connected_components(graph, directed=False)[1][bases], [[], []]  # type: ignore[var-annotated]
    turns = np.random.default_rng(seed).permutation(len(prompts))[linked]
    for _, members in itertools.groupby(turns.argsort(kind="stable"), turns.__getitem__):
        min(found, key=len).extend(pairs[i] for i in members)
    if min(map(len, found)) < 8:
        raise UnmixError(
            f"These {len(pairs):,} pairs leave under 8 to test on that share no prompt with the "
            "rest.\nGive more, or give held-out pairs as --heldout."
        )
    return found


class Decision(NamedTuple):
    """The tokens up to the first in which two answers differ, and the answers' next ones."""

    shared: list[int]
    tokens: list[int]
    several: bool  # whether either answer has more than that one token

    @classmethod
    def of(cls, style: Style, prompt: str, answers: Sequence[str]) -> "Decision":
        number = prompt[-1].isdigit() and all(answer[0].isdigit() for answer in answers)
        spaced = not (style.chat or number) and re.search(
            rf"({LETTER}|[,.:;?!)%]| -?[=>])$", prompt
        )
        spelt = [" " * bool(spaced and not answer[0].isspace()) + answer for answer in answers]
        before, *wholes = style.model.tokenizer.encode([prompt, *(prompt + one for one in spelt)])
        if style.chat or any(whole[: len(before)] != before for whole in wholes):
            found = style.model.tokenizer.encode(spelt)
        else:  # some tokenizers spell a word differently at the start of a text
            found = [whole[len(before) :] for whole in wholes]
        for i, tokens in enumerate(zip(*found, strict=False)):
            if len(set(tokens)) == len(tokens):
                return cls(found[0][:i], list(tokens), max(map(len, found)) > 1)
            if len(set(tokens)) > 1:
                alike = [a for a, t in zip(answers, tokens, strict=True) if tokens.count(t) > 1]
                raise UnmixError(
                    f"No one token tells the answers {alike[:4]} from each other and the rest."
                )
        raise UnmixError(
            f"No token tells the answers {' and '.join(map(repr, answers))} apart, as one begins "
            "with the other.\nEnd both with a full stop, or choose others."
        )


@dataclass(frozen=True)
class Task:
    """Pairs as the model reads them. `answers` [pair, 2] are the base's token and the source's.

    If `counterfactual`, the second is what a patch should give, though the source itself need not.
    """

    bases: list[list[int]]
    sources: list[list[int]]
    answers: np.ndarray
    clusters: np.ndarray  # a pair and its reverse are one
    notes: list[str]
    counterfactual: bool

    @classmethod
    def of(cls, style: Style, pairs: Sequence[Interchange], counterfactual: bool = False) -> "Task":
        decisions = [Decision.of(style, pair.base, pair[2:]) for pair in pairs]
        bases, sources = (
            [fitting(style, pair[side], d) for pair, d in zip(pairs, decisions, strict=True)]
            for side in range(2)
        )
        numbers: dict[frozenset[str], int] = {}
        clusters = [numbers.setdefault(frozenset(pair[:2]), len(numbers)) for pair in pairs]
        answers = np.array([decision.tokens for decision in decisions])
        return cls(
            bases, sources, answers, np.array(clusters), several_tokens(decisions), counterfactual
        )


def fitting(style: Style, prompt: str, decision: Decision) -> list[int]:
    """The prompt's ids, up to where the answers part."""
    ids, room = style.prompt(prompt) + decision.shared, style.model.max_context
    if len(ids) > room:
        raise UnmixError(f"The prompt {prompt[:40]!r} has {len(ids):,} tokens, and {room:,} fit.")
    return ids


def several_tokens(decisions: Sequence[Decision]) -> list[str]:
    if not (count := sum(decision.several for decision in decisions)):
        return []
    return [
        f"For {count:,} prompt(s) an answer has several tokens. The answers are compared at the "
        "first in which they differ, and any before it count as part of the prompt."
    ]
