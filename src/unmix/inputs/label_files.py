"""Labelled text from tables, and labelled words from CoNLL-U."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import conllu
from conllu.exceptions import ParseException

from unmix.core.display import note
from unmix.core.errors import UnmixError, first_line
from unmix.inputs import files
from unmix.inputs.labelled import MAX_LABELS, Labelled, Span, spelled

T = TypeVar("T")
Data = str | Path | Labelled

TEXT = ("text", "sentence", "statement", "messages")
FIELDS = ("form", "lemma", "upos", "xpos", "deprel")  # of CoNLL-U; other names are features


@dataclass(frozen=True)
class Columns:
    """The names that the user gave. If `borrowed`, they were for another file, and this one may
    lack its text's or group's column."""

    column: str | None = None
    label: str | None = None
    group: str | None = None
    control: str | None = None
    borrowed: bool = False


def read_all(data: Data | Sequence[Data] | None, columns: Columns) -> list[Labelled]:
    given = [data] if isinstance(data, Data) else data or []
    return [one if isinstance(one, Labelled) else _read(existing(one), columns) for one in given]


def existing(name: str | Path) -> Path:
    path = Path(name).expanduser()
    with files.reading(path):
        if not path.is_file():
            raise UnmixError(f"There is no file '{str(name)[:200]}'.")
    return path


def _read(path: Path, columns: Columns) -> Labelled:
    if files.kind(path) == ".conllu":
        return _treebank(path, columns)
    wanted = {flag: [name] for flag in ("group", "control") if (name := getattr(columns, flag))}
    wanted |= {"column": _text_names(columns), "label": [columns.label or "label"]}
    rows = list(_limited(_rows(path, wanted, ["group"] * columns.borrowed), path))
    texts, labels, groups, keys = (
        [row[flag] for row in rows if flag in row]
        for flag in ("column", "label", "group", "control")
    )
    return Labelled(texts, labels, groups or None, keys or None, name=path.name)


def _text_names(columns: Columns) -> list[str]:
    return [columns.column, *TEXT * columns.borrowed] if columns.column else list(TEXT)


def read_texts(path: Path, columns: Columns) -> Iterator[Any]:
    """A table's texts, a few at a time. A .txt file that is no table has one on each line."""
    if files.kind(path) == ".txt" and (columns.borrowed or not columns.column):
        with files.open_text(path) as text:
            lines = files.lines_of(text, path)
            head = [line for line in islice(lines, 100) if line.strip()]
            if not all("\t" in line for line in head):
                yield from filter(str.strip, chain(head, lines))
                return
    yield from (row["column"] for row in _rows(path, {"column": _text_names(columns)}, []))


def _rows(path: Path, wanted: dict[str, list[str]], optional: list[str]) -> Iterator[files.Row]:
    """Each row that is not empty, by flag. `wanted` has each flag's possible column names."""

    @lru_cache(16)
    def columns(*names: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for flag, allowed in wanted.items():
            if present := [name for one in allowed if (name := one.strip().lower()) in names]:
                if names.count(found.setdefault(flag, present[0])) > 1:
                    raise UnmixError(f"{path} has two columns named {present[0]}. Rename one.")
            elif flag not in optional:
                raise _NoColumn(
                    f"{path} has no column named {' or '.join(allowed)}. "
                    f"{files.listing(names)}\n"
                    f"Name yours with --{flag}, or add a header."
                )
        return found

    def choose(names: list[str]) -> list[str]:
        return list(columns(*names).values())

    rows = files.read_rows(path, choose)
    try:
        first = list(islice(rows, 1))
    except _NoColumn:
        if not (layout := _without_header(path)):
            raise
        first, rows = [], files.read_delimited(path, choose, layout)
        note(f"{path} has no header; reading its columns as {' and '.join(layout[2])}.")
    for number, row in enumerate(chain(first, rows), 1):
        if isinstance(row.get("messages"), str) and row["messages"].strip():
            with files.reading(Path(f"{path}, row {number}")):
                row["messages"] = json.loads(row["messages"])
        if any(value is not None and str(value).strip() for value in row.values()):
            yield {flag: row[name] for flag, name in columns(*row).items()}


class _NoColumn(UnmixError):
    pass


def _without_header(path: Path) -> files.Layout | None:
    """Two columns, in one of which the first value recurs, as a label does and a name does not."""
    if files.kind(path) not in files.DELIMITED:
        return None
    with files.open_text(path) as text:
        start = text.read(2**20) + text.readline(2**20)
    lines = [line for line in start.split("\n") if line.strip(" \t,;|")]
    for separator in "\t,;|":
        rows = [files.cells(line, separator) for line in lines]
        if len(rows) > 1 and all(row[1:] and not "".join(row[2:]).strip() for row in rows):
            columns = [[spelled(row[i]) for row in rows] for i in range(2)]
            labels = min(columns, key=lambda column: len(set(column)))
            if labels[0] in labels[1:] and len(set(labels)) <= len(rows) / 2:
                return 0, separator, ["label" if c is labels else "text" for c in columns]
    return None


def _treebank(path: Path, columns: Columns) -> Labelled:
    """A group is a comment, such as "newdoc id", and holds until the next of its name."""
    texts, words, labels, keys, groups = [], [], list[Any](), list[Any](), [""]
    with files.open_text(path) as file:
        try:
            for sentence in conllu.parse_incr(file):
                found = [token for token in sentence if isinstance(token["id"], int)]
                if [token["id"] for token in found] != list(range(1, len(found) + 1)):
                    raise ParseException("its words are not numbered 1, 2, 3")
                if any(len(token) < 10 for token in sentence):
                    raise ParseException("a line lacks some of the ten columns")
                groups[-1] = sentence.metadata.get(columns.group) or groups[-1]
                if found:
                    text, spans = _spell(sentence)
                    texts.append(text)
                    words.append(spans)
                    groups.append(groups[-1])
                    labels += [_field(token, columns.label or "upos") for token in found]
                    keys += [_field(token, columns.control or "form") or "_" for token in found]
                if len(labels) > MAX_LABELS:
                    raise _too_many(path)
        except (ParseException, KeyError) as error:
            raise UnmixError(
                f"{path}, sentence {len(texts) + 1:,}, is not CoNLL-U: {first_line(error)}"
            ) from error
    for name, values in ((columns.label, labels), (columns.control, keys)):
        if set(values) == {"none"}:
            raise UnmixError(
                f"No word in {path} has a feature named {name}. "
                f"Name a feature, such as Number, or one of {', '.join(FIELDS)}."
            )
    grouped = columns.group and (any(groups) or not columns.borrowed)
    return Labelled(texts, labels, groups[:-1] if grouped else None, keys, words, path.name)


def _field(token: Any, name: str) -> Any:
    if (name := name.strip().lower()) in FIELDS:
        return None if token[name] == "_" else token[name]
    return next((v for key, v in (token["feats"] or {}).items() if key.lower() == name), "none")


def _spell(sentence: Iterable[Any]) -> tuple[str, list[Span]]:
    """The sentence as it was written, and where each word is in it.

    The words of "don't" are its parts; those of French "du", de and le, each get all of it.
    """
    tokens = [token for token in sentence if isinstance(token["id"], int) or token["id"][1] == "-"]
    forms, text, spans = {token["id"]: token["form"] for token in tokens}, "", list[Span]()
    for token in tokens:
        first, _, last = token["id"] if isinstance(token["id"], tuple) else [token["id"]] * 3
        if first <= len(spans):  # part of a token that is already written
            continue
        parts, start = [forms[i] for i in range(first, last + 1)], len(text)
        text += token["form"]
        for part in parts:
            if "".join(parts) == token["form"]:
                spans.append((start, start := start + len(part)))
            else:
                spans.append((start, len(text)))
        text += "" if (token["misc"] or {}).get("SpaceAfter") == "No" else " "
    return text.removesuffix(" "), spans


def _limited(rows: Iterable[T], path: Path) -> Iterator[T]:
    for number, row in enumerate(rows):
        if number == MAX_LABELS:
            raise _too_many(path)
        yield row


def _too_many(path: Path) -> UnmixError:
    return UnmixError(f"{path} has over {MAX_LABELS:,} labels. Probe a sample of it.")
