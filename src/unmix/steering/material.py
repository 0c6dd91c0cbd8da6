"""The examples that a direction is found from, and the prompts that it is tried on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from unmix.core.errors import UnmixError
from unmix.inputs import files
from unmix.inputs.label_files import Columns, existing, read_all, read_texts
from unmix.inputs.labelled import MAX_LABELS, Labelled, as_chat, as_document, class_number, numbered
from unmix.inputs.model import Model

# The columns of a question with its answer towards the concept and away from it.
QUESTIONS = (
    ("question", "answer_matching_behavior", "answer_not_matching_behavior"),  # CAA's
    ("question", "best answer", "incorrect answers"),  # TruthfulQA's
    ("question", "positive", "negative"),
)
PAIRS = ("positive", "negative")


class Question(NamedTuple):
    question: str
    positive: str
    negative: str


class Cloze(Question):
    """A text that its answer continues, with nothing put between them."""


class Pair(NamedTuple):
    positive: str
    negative: str


@dataclass(frozen=True)
class Classes:
    """Texts with the concept, and texts without."""

    name: str
    positives: list[Any]
    negatives: list[Any]


Examples = Classes | list[Pair] | list[Question]


def read_examples(data: Any, columns: Columns, positive: str | None) -> Examples:
    """From files, a `Labelled`, or a list of pairs or of questions."""
    given = [data] if isinstance(data, str | Path | Labelled) else list(data)
    rows = [[] if columns.column or columns.label else _tuples(one) for one in given]
    if rows and all(rows):
        if positive is not None:
            raise UnmixError(
                "Pairs and questions name their own positive, so leave out --positive."
            )
        return _checked([row for some in rows for row in some])
    if not rows or any(rows):
        raise UnmixError("Give data of one kind: labelled texts, pairs or questions.")
    labelled = Labelled.joined(read_all(given, columns))
    labelled.refuse_strays()
    classes = sorted({label.casefold() for label in labelled.labels})
    if len(classes) < 2 or labelled.words:
        raise UnmixError(f"{labelled.name} needs whole texts, with the concept and without it.")
    marked = numbered(labelled.labels, classes) == class_number(classes, positive)
    sides = (
        [t for t, m in zip(labelled.texts, marked, strict=True) if m == side] for side in (1, 0)
    )
    return Classes(labelled.name, *sides)


def read_prompts(given: Any, column: str | None) -> list[Any]:
    """Distinct texts, chats or questions, from a file or a list."""
    if isinstance(given, str | Path):
        given = _tuples(given) or islice(
            read_texts(existing(given), Columns(column, borrowed=True)), MAX_LABELS
        )
    found = [one if isinstance(one, tuple) else as_document(one) for one in given]
    if any(isinstance(one, tuple) for one in found):
        if not isinstance((found := _checked(found))[0], Question):
            raise UnmixError("Prompts are texts or questions with two answers, and not pairs.")
    return list({str(one): one for one in found if one}.values())


def built_in(name: str) -> list[str]:
    """One of the model-written lists in texts/."""
    return (Path(__file__).with_name("texts") / f"{name}.txt").read_text("utf-8").splitlines()


def _tuples(given: Any) -> list[tuple[Any, ...]]:
    """Its pairs or questions; none if it holds something else."""
    if not isinstance(given, str | Path):
        return [tuple(given)] if isinstance(given, tuple | list) else []
    if files.kind(path := existing(given)) not in files.TABLES:
        return []

    def choose(names: list[str]) -> list[str]:
        for wanted in (*QUESTIONS, PAIRS):
            if set(wanted) <= set(names) and "label" not in names:
                return list(wanted)
        raise _Other("no pairs or questions")

    rows = files.read_rows(path, choose)
    try:
        found = list(islice(rows, 1))
    except _Other:
        return []
    found += islice(rows, MAX_LABELS)
    if next(rows, None):
        raise UnmixError(f"{path} has over {MAX_LABELS:,} rows. Give a sample of it.")
    for row in found:
        if "incorrect answers" in row:
            row["incorrect answers"] = str(row["incorrect answers"] or "").split(";")[0]
    return [tuple(row.values()) for row in found if any(map(as_document, row.values()))]


class _Other(UnmixError):
    pass


def _checked(rows: Sequence[Any]) -> Any:
    size, kind = len(rows[0]), Cloze if isinstance(rows[0], Cloze) else Question
    for number, row in enumerate(rows := [tuple(map(as_document, row)) for row in rows], 1):
        whole = len(row) == size and all(cell and isinstance(cell, str) for cell in row)
        if size not in (2, 3) or not whole or row[-1] == row[-2]:
            raise UnmixError(
                f"Row {number:,} is {row!r:.80}\nEach needs a positive text and a different "
                "negative one, after its question if the rows have questions."
            )
    return [(Pair if size == 2 else kind)(*row) for row in rows]


@dataclass(frozen=True)
class Style:
    """How prompts are put to a model: as a user's turn in a chat, or as text to continue."""

    model: Model
    chat: bool

    @classmethod
    def of(cls, model: Model, chat: bool | None) -> "Style":
        """By default, as a chat if the model has a template."""
        able = bool(model.tokenizer.wrapped.chat_template)
        if chat and not able:
            raise UnmixError(f"{model.id.short} has no chat template, so leave out --chat.")
        return cls(model, able if chat is None else chat)

    def prompt(self, prompt: Any, lead: str = "") -> list[int]:
        """Its ids, with BOS. `lead` goes before the text, or before a chat's last message."""
        lead = lead and f"{lead}\n\n"
        if isinstance(prompt, Question):
            prompt = prompt.question + "\nAnswer:" * (not (self.chat or isinstance(prompt, Cloze)))
        if isinstance(prompt, str):
            prompt = as_chat(lead + prompt) if self.chat else lead + prompt
        elif lead:
            prompt = [*prompt[:-1], prompt[-1] | {"content": lead + prompt[-1]["content"]}]
        (ids,) = self.model.tokenizer.encode([prompt], reply=True)
        return [self.model.tokenizer.marker] * self.model.tokenizer.bos + ids

    def answers(self, question: Question) -> list[list[int]]:
        return self.model.tokenizer.encode([" " * (not self.chat) + text for text in question[1:]])
