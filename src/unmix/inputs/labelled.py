"""Texts with a label each, or with a label on each word."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from unmix.core.errors import UnmixError
from unmix.inputs.tokenizer import Document, is_chat

MAX_LABELS = 2_000_000
# What spreadsheets, R and pandas write in a cell that has no value.
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null"}
_POSITIVE = ("1", "true", "yes", "positive", "pos")

# A letter of a script that puts spaces between words, as Chinese and Japanese do not.
LETTER = r"[^\W\u3040-\u30ff\u3400-\u9fff]"

Span = tuple[int, int]


@dataclass(frozen=True, repr=False)
class Labelled:
    """Texts or chats with their labels. Texts of one group stay on one side of a split.

    To label words, give `words`: for each text, the (start, end) of each word in characters.
    `labels` then runs through all the words. `keys`, one for each label, key the control task.
    """

    texts: Sequence[Any]
    labels: Sequence[Any]
    groups: Sequence[Any] | None = None
    keys: Sequence[Any] | None = None
    words: Sequence[Sequence[Span]] | None = None
    name: str = field(default="texts given in Python", compare=False)

    def __post_init__(self) -> None:
        texts = [text if self.words else as_document(text) for text in self.texts]
        object.__setattr__(self, "texts", texts)
        if not texts:
            raise UnmixError(f"{self.name} is empty: it holds no labelled text.")
        if empty := [i for i, text in enumerate(texts) if not text]:
            raise UnmixError(
                f"{self.name}: {len(empty):,} row(s) have no text, first row {empty[0] + 1:,}. "
                "Fill them in or remove them."
            )
        if self.words is not None and len(self.words) != len(texts):
            raise UnmixError(f"{self.name} has words for {len(self.words)} of {len(texts)} texts.")
        self._settle("labels", self.owners, _MISSING)
        self._settle("groups", np.arange(len(texts)), {""})
        self._settle("keys", self.owners, {""})

    def _settle(self, part: str, owners: np.ndarray, missing: set[str]) -> None:
        if (given := getattr(self, part)) is None:
            return
        values = [
            spelled(value) for value in (given.tolist() if hasattr(given, "tolist") else given)
        ]
        if len(values) != len(owners):
            raise UnmixError(f"{self.name} needs {len(owners):,} {part}, and has {len(values):,}.")
        if lacking := [i for i, value in enumerate(values) if value.lower() in missing]:
            mark = values[lacking[0]]
            raise UnmixError(
                f"{self.name}: {len(lacking):,} of the {part} are missing, first in "
                f"{self.describe(owners[lacking[0]])}.\nFill them in or remove those rows."
                + (f" If '{mark}' is a class, rename it." if mark else "")
            )
        object.__setattr__(self, part, values)

    @cached_property
    def owners(self) -> np.ndarray:
        """For each label, the number of its text."""
        each = [len(spans) for spans in self.words] if self.words else 1
        return np.repeat(np.arange(len(self.texts)), each)

    @cached_property
    def spans(self) -> list[Span]:
        return [span for spans in self.words or () for span in spans]

    @cached_property
    def items(self) -> list[str]:
        """For each label, the text or word that it is about."""
        if not self.words:
            return [plain(text) for text in self.texts]
        return [self.texts[i][a:b] for i, (a, b) in zip(self.owners, self.spans, strict=True)]

    @cached_property
    def identities(self) -> list[str]:
        """Equal for duplicates: texts that differ at most in letter case and spacing."""
        folded = (unicodedata.normalize("NFKC", plain(text)).casefold() for text in self.texts)
        return [_digest(" ".join(text.split())) for text in folded]

    @cached_property
    def group_identities(self) -> list[str]:
        return [_digest(group.casefold()) for group in self.groups or ()]

    @cached_property
    def digest(self) -> str:
        return _digest(json.dumps([self.texts, self.labels, self.groups, self.keys, self.words]))

    def describe(self, text: int) -> str:
        """Enough for the user to find a text in the file."""
        what = "sentence" if self.words else "row"
        return f"{what} {text + 1:,} ({plain(self.texts[text])[:40]!r})"

    def refuse_strays(self) -> None:
        """Among a few full classes, a label that occurs once is a slip or a row of totals."""
        folded = [label.casefold() for label in self.labels]
        rarest, times = (counts := Counter(folded)).most_common()[-1]
        if not self.words and times == 1 and 2 < len(counts) <= min(10, len(folded) / 10):
            row = folded.index(rarest)
            raise UnmixError(
                f"{self.name}: only {self.describe(row)} has the label '{self.labels[row][:40]}'.\n"
                "Correct or remove that row, or give its class more rows."
            )

    def as_chats(self) -> "Labelled":
        return replace(self, texts=list(map(as_chat, self.texts)))

    def only(self, texts: np.ndarray) -> "Labelled":
        """The texts that a mask marks."""

        def kept(values: Sequence[Any] | None, mask: np.ndarray) -> Any:
            return values and [value for value, keep in zip(values, mask, strict=True) if keep]

        per_text = {part: kept(getattr(self, part), texts) for part in ("texts", "groups", "words")}
        labels, keys = (kept(values, texts[self.owners]) for values in (self.labels, self.keys))
        return Labelled(labels=labels, keys=keys, name=self.name, **per_text)

    @classmethod
    def joined(cls, parts: Sequence["Labelled"]) -> "Labelled":
        if len(parts) == 1:
            return parts[0]
        name, columns = " + ".join(part.name for part in parts), dict[str, Any]()
        for column in ("texts", "labels", "groups", "keys", "words"):
            given = [getattr(part, column) for part in parts]
            if any(given) and not all(given):
                raise UnmixError(f"Only some of {name} have {column}. Give data of one kind.")
            columns[column] = given[0] and [value for values in given for value in values]
        return cls(**columns, name=name)

    def __repr__(self) -> str:
        return f"Labelled({self.name}: {len(self.texts):,} texts, {len(self.labels):,} labels)"


class Verbatim(str):
    """Text that keeps the spaces round it, such as a rendered chat."""


def as_document(value: Any) -> Document:
    """A chat as it is, and anything else as text without the spaces round it."""
    if is_chat(value) or isinstance(value, Verbatim):
        return value
    if isinstance(value, list | dict):
        raise UnmixError(f"Expected text or a list of role and content messages: {value!r:.60}")
    text = "" if value is None or value != value else str(value).strip()
    return text.encode(errors="replace").decode()  # JSON may hold half of a surrogate pair


def as_chat(text: Any) -> Any:
    """Text as a user's turn."""
    return [{"role": "user", "content": text}] if text and isinstance(text, str) else text


def plain(text: Any) -> str:
    return text if isinstance(text, str) else "\n".join(str(turn["content"]) for turn in text)


def spelled(value: Any) -> str:
    """A label as text: 1, 1.0 and " 1 " are all "1". Other codes, such as 01, stay as they are."""
    if isinstance(value, list | dict):
        raise UnmixError(f"A label must be a single value, not {value!r:.60}.")
    return "" if value is None else _spelled(str(value).strip())


@lru_cache(2**16)
def _spelled(text: str) -> str:
    text = unicodedata.normalize("NFKC", text)
    if re.fullmatch(r"[+-]?\d{1,18}([.,]00?|(\.\d+)?[eE][+-]\d\d)", text):
        number = Decimal(text.replace(",", "."))
        return str(int(number)) if number == int(number) else text
    return text


def numbered(labels: Iterable[str], classes: Sequence[str]) -> np.ndarray:
    """Each label's place among `classes`, in any letter case; −1 if it has none."""
    places = {name.casefold(): i for i, name in enumerate(classes)}
    return np.array([places.get(label.casefold(), -1) for label in labels], np.int64)


def class_number(classes: Sequence[str], label: Any = None, flag: str = "positive") -> int:
    """A class's place. Of two classes, the default is the one with a name like 1 or true."""
    names = [spelled(label)] if label is not None else _POSITIVE * (len(classes) == 2)
    found = {int(i) for i in numbered(names, classes)} - {-1}
    if len(found) != 1:
        problem = "Name the positive class" if label is None else f"There is no class '{label}'"
        raise UnmixError(f"{problem}: --{flag} takes {', '.join(classes)[:200]}.")
    return found.pop()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
