"""Where text comes from: files, folders, globs, a hub data set, or Python."""

import glob
import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from unmix.core.errors import UnmixError, first_line
from unmix.inputs import files
from unmix.inputs.tokenizer import Document, is_chat

COLUMNS = ("text", "messages", "input_ids")
RUN_RECORD = "unmix.json"  # marks a run folder
PIECE = 4000  # characters; a text over twice as long is cut into documents of about this size

_FORMATS = files.TEXT + files.TABLES
_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")

# The parts of one file or row, as documents.
Work = Iterator[Document]


@dataclass(frozen=True)
class Texts:
    """Documents held in Python: strings, lists of chat messages, or lists of token ids."""

    documents: Iterable[Document]
    name: str = "texts given in Python"

    def __post_init__(self) -> None:
        given = [self.documents] if isinstance(self.documents, str) else self.documents
        documents = [d.tolist() if hasattr(d, "tolist") else d for d in given]
        object.__setattr__(self, "documents", documents)


Src = str | Path | Texts | Sequence[str | Path | Texts]


class Source:
    """One or more `Src`, checked to exist. `column` names the column that holds the documents."""

    def __init__(self, src: Src, column: str | None = None) -> None:
        given = [src] if isinstance(src, str | Path | Texts) else list(src)
        if not given:
            raise UnmixError("No text was given. Pass --text with files, folders or a data set.")
        self.name = ", ".join(_label(one) for one in given[:3]) + ", …" * (len(given) > 3)
        self.column = column
        self._parts = [part for one in given for part in _resolve(one)]

    @cached_property
    def digest(self) -> str:
        """Changes with the content; not with a file's name, date or place in the list."""
        digests = []
        for part in self._parts:
            if isinstance(part, Path):
                digests.append(files.digest(part))
            else:
                content = list(part.documents) if isinstance(part, Texts) else part
                digests.append(
                    hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()
                )
        return hashlib.sha256(repr((sorted(digests), self.column)).encode()).hexdigest()[:16]

    @property
    def paths(self) -> list[Path]:
        return [part for part in self._parts if isinstance(part, Path)]

    @property
    def size(self) -> float:
        """Roughly how many characters there are."""
        return sum(
            part.stat().st_size * (4 if part.suffix.lower() in (".gz", ".parquet") else 1)
            if isinstance(part, Path)
            else sum(len(str(document)) for document in part.documents)
            if isinstance(part, Texts)
            else math.inf
            for part in self._parts
        )

    def check(self) -> None:
        """Read the first document, so that most mistakes show before a model is loaded."""
        if not any(document for work in self.works(2**20) for document in work):
            raise UnmixError(f"{self.name} is empty: it holds no text.")

    def works(self, enough: int) -> Iterator[Work]:
        """Every local file or row; from a hub data set, about `enough` characters."""
        for part in self._parts:
            yield from self._read(part, enough)

    def _read(self, part: Path | Texts | str, enough: int) -> Iterator[Work]:
        if isinstance(part, Path) and files.kind(part) in files.TEXT:
            yield _cut(files.read_chunks(part, PIECE))
            return
        rows: Iterable[files.Row]
        if isinstance(part, Path):
            rows = files.read_rows(part, partial(self._choose, part))
        elif isinstance(part, Texts):
            rows = ({"text": document} for document in part.documents)
        else:
            rows = self._stream(part, enough)
        for number, row in enumerate(rows, 1):
            try:
                yield _documents(row)
            except ValueError as error:
                raise UnmixError(
                    f"{_label(part)}, row {number}, holds {str(list(row.values()))[1:60]}\n"
                    "Expected text, or in JSON a list of token ids or of role and content messages."
                ) from error

    def _choose(self, part: Path | str, names: list[str]) -> list[str]:
        wanted = [self.column.strip().lower()] if self.column else COLUMNS
        if found := [name for name in wanted if name in names]:
            return found
        raise UnmixError(
            f"{part} has no column named {' or '.join(wanted)}. "
            f"{files.listing(names)}\nName yours with --column."
        )

    def _stream(self, spec: str, enough: int) -> Iterator[files.Row]:
        problem = f"'{spec}' is not a file or folder here, and as a hub data set it"
        try:
            import datasets
        except ImportError:
            raise UnmixError(f"{problem} needs the extra: pip install '.[datasets]'.") from None
        name, config, split = [*spec.split(":"), "", ""][:3]
        try:
            rows = datasets.load_dataset(
                name, config or None, split=split or "train", streaming=True
            )
            for row in rows.shuffle(seed=0, buffer_size=1000):
                yield (row := files.pick(row, partial(self._choose, spec)))
                if (enough := enough - max(len(str(value)) for value in row.values())) <= 0:
                    return
        except UnmixError:
            raise
        except Exception as error:  # the hub client and each file format raise their own kinds
            raise UnmixError(f"{problem} cannot be read: {first_line(error)}") from error


def _resolve(one: str | Path | Texts) -> Sequence[Path | Texts | str]:
    if isinstance(one, Texts):
        return [one]
    path = Path(one).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 - unlike Path, it takes a name that is too long
        if files.kind(path) not in _FORMATS:
            raise UnmixError(
                f"Cannot read {path}: text comes as {', '.join(_FORMATS)}, or gzipped."
            )
        return [path]
    matches = [str(path)] if os.path.isdir(path) else glob.glob(str(path), recursive=True)  # noqa: PTH112, PTH207
    found = sorted({file for match in matches for file in _walk(Path(match))})
    if found:
        return found
    if matches:
        raise UnmixError(f"{one} holds no {', '.join(_FORMATS)} files.")
    if isinstance(one, str) and _HUB.fullmatch(one):
        if files.kind(path) not in _FORMATS and not path.parent.is_dir():
            return [one]
    raise UnmixError(
        f"There is no file or folder '{str(one)[:200]}'. Give a path, a glob, a hub data set as "
        "owner/name, or in Python unmix.Texts([...])."
    )


def _walk(path: Path) -> Iterator[Path]:
    """Readable files at or under `path`, leaving out hidden ones and unmix's own run folders."""
    if any((folder / RUN_RECORD).exists() for folder in path.parents):
        return
    if path.is_file() and files.kind(path) in _FORMATS:
        yield path
    for folder, folders, names in os.walk(path):
        if RUN_RECORD in names:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        visible = (Path(folder, name) for name in names if not name.startswith("."))
        yield from (file for file in visible if files.kind(file) in _FORMATS)


def _documents(row: files.Row) -> Work:
    """From the first column that is not blank. In a table, ids and messages may be JSON text."""
    filled = ((name, v) for name, v in row.items() if v == v and v not in (None, "", []))  # not NaN
    name, value = next(filled, ("text", ""))
    if isinstance(value, str) and name in ("messages", "input_ids"):
        value = json.loads(value)
    if isinstance(value, str | int | float):
        text = str(value)
        return _cut(text[i : i + PIECE] for i in range(0, len(text), PIECE))
    if _is_list_of(value, int):
        size = len(value) if len(value) <= PIECE else PIECE // 4
        return (value[i : i + size] for i in range(0, len(value), size))
    if is_chat(value):
        return iter([value])
    raise ValueError(value)


def _cut(chunks: Iterable[str]) -> Iterator[str]:
    """Regroup a text into pieces that end at a paragraph, a line or a word. Skips blank ones."""
    text = ""
    for chunk in chunks:
        text += chunk
        while len(text) > 2 * PIECE:
            ends = (text.rfind(gap, PIECE // 2, PIECE) for gap in ("\n\n", "\n", " "))
            end = next((end for end in ends if end > 0), PIECE)
            piece, text = text[:end], text[end:]
            if piece.strip():
                yield piece.strip("\n")
    if text.strip():
        yield text.strip("\n")


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is kind for item in value)


def _label(one: str | Path | Texts) -> str:
    """A name for reports, which get shared: without the folders above it."""
    if isinstance(one, Texts):
        return one.name
    path = Path(one).expanduser()
    return path.resolve().name if os.path.exists(path) or "*" in str(one) else str(one)  # noqa: PTH110
