"""Text and tables, read from files as people save them, a little at a time."""

import codecs
import csv
import glob
import gzip
import hashlib
import io
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
import duckdb
from safetensors import SafetensorError

from unmix.core.display import note
from unmix.core.errors import UnmixError, first_line

TEXT = (".txt", ".md")
TABLES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
DELIMITED = (".csv", ".tsv", ".txt")
# Besides UTF-8. One code page for each script: two for Latin letters could not be told apart.
ENCODINGS = ["utf_16", "utf_16_le", "utf_32", "cp1252", "cp1251", "cp932", "gb18030", "cp949"]
MAX_ROW = 2**25  # bytes in one row of a table
HEADER_WITHIN = 20  # rows of titles and notes that may stand above a header

# Given a table's column names, in lower case: the ones to read. Raises UnmixError if they lack.
Choose = Callable[[list[str]], list[str]]
Row = dict[str, Any]
# The number of lines before a table's first row, its separator, and its columns' names.
Layout = tuple[int, str, list[str]]


def kind(path: Path) -> str:
    """The suffix that names the format: ".jsonl" for "a.JSONL.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file as text with plain newlines, whatever its encoding and compression."""
    with reading(path), (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        sample = file.read(2**20)
        # Valid UTF-8 is never put to a guess: the guesser takes a few emoji for Cyrillic.
        encoding = "utf-8-sig"
        if not _is_text(sample, encoding):
            guess = charset_normalizer.from_bytes(sample, cp_isolation=ENCODINGS).best()
            if guess is None or not _is_text(sample, encoding := guess.encoding):
                raise UnmixError(f"{path} is binary, or in a rare encoding. Save text as UTF-8.")
            note(f"{path} is not UTF-8; reading it as {encoding}.")
        file.seek(0)
        yield io.TextIOWrapper(file, encoding)


def _is_text(sample: bytes, encoding: str) -> bool:
    try:
        return (
            codecs.getincrementaldecoder(encoding)().decode(sample).count("\0") <= len(sample) / 100
        )
    except UnicodeError:
        return False


def read_chunks(path: Path, size: int) -> Iterator[str]:
    with open_text(path) as text:
        yield from iter(lambda: text.read(size), "")


def lines_of(text: TextIO, path: Path) -> Iterator[str]:
    """Never holds more than `MAX_ROW` of a line."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW), ""), 1):
        if len(line) == MAX_ROW:
            raise UnmixError(f"{path}, line {number}, is over {MAX_ROW >> 20} MB. Split it up.")
        yield line


def read_rows(path: Path, choose: Choose) -> Iterator[Row]:
    """The chosen columns of each row. Names match whatever their case or the spaces round them."""
    readers = {".json": _json, ".jsonl": _jsonl, ".parquet": _parquet}
    readers |= dict.fromkeys(DELIMITED, read_delimited)
    if kind(path) not in readers:
        raise UnmixError(f"{path} is not a table. Tables are {', '.join(TABLES)}.")
    with reading(path):
        yield from readers[kind(path)](path, choose)


def pick(record: Any, choose: Choose) -> Row:
    """The chosen fields of a JSON record. A bare string is a record with one field, "text"."""
    fields = record if isinstance(record, dict) else {"text": record}
    fields = {_name(key): value for key, value in fields.items()}
    return {name: fields[name] for name in choose(list(fields))}


def listing(names: Sequence[str]) -> str:
    """For a message about a column that a table lacks."""
    return f"It has: {', '.join(name[:30] for name in names[:12])}."


def columns(path: Path, needed: Sequence[str], optional: Sequence[str] = ()) -> Choose:
    """Chooses all of `needed`, and those of `optional` that are there."""

    def choose(names: list[str]) -> list[str]:
        spelt = {re.sub(r"[ -]", "_", name): name for name in names}
        if not set(needed) <= set(spelt):
            raise UnmixError(f"{path} needs the column(s) {', '.join(needed)}. {listing(names)}")
        return [spelt[name] for name in (*needed, *optional) if name in spelt]

    return choose


def _name(cell: str) -> str:
    return cell.strip().lower()


def _jsonl(path: Path, choose: Choose) -> Iterator[Row]:
    with open_text(path) as text:
        for number, line in enumerate(lines_of(text, path), 1):
            try:
                if line.strip() and (record := json.loads(line)):
                    yield pick(record, choose)
            except json.JSONDecodeError as error:
                raise UnmixError(f"{path}, line {number}, is not JSON: {error.msg}.") from error
            except UnmixError as error:
                raise type(error)(f"Line {number}: {error}") from None


def _json(path: Path, choose: Choose) -> Iterator[Row]:
    with _as_utf8(path) as copy, _database() as db:
        query = f"FROM read_json_objects(?, format = 'auto', maximum_object_size = {MAX_ROW})"
        for (text,) in _fetch(db.execute(query, [copy])):
            if text and (record := json.loads(text)):
                yield pick(record, choose)


def read_delimited(path: Path, choose: Choose, layout: Layout | None = None) -> Iterator[Row]:
    """Nothing is sniffed: a sniffer may take an apostrophe for a quote and silently merge rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    with open_text(path) as text:
        head = [text.readline(2**16) for _ in range(HEADER_WITHIN)]
        if not "".join(head).strip():
            return
        skip, separator, names = layout or _header(head, choose)
        columns = {name: names.index(name) for name in choose([name for name in names if name])}

        def lines() -> Iterator[str]:
            text.seek(0)
            return islice(lines_of(text, path), skip, None)

        # Tab-separated files often quote nothing. If every line is a whole row, a stray quote in
        # one is text, and must not reach the next.
        rows: Iterable[list[str]]
        if separator == "\t" and all(
            line.count(separator) == len(names) - 1 for line in lines() if line.strip()
        ):
            rows = (cells(line, separator) for line in lines())
        else:
            rows = csv.reader(lines(), delimiter=separator, strict=True, skipinitialspace=True)
        number = 0
        try:
            for number, row in enumerate(rows, 1):
                if any(cell.strip() for cell in row[len(names) :]):
                    number -= 1
                    raise csv.Error("it has more cells than the header")
                yield {name: row[i] if i < len(row) else "" for name, i in columns.items()}
        except csv.Error as error:
            raise UnmixError(
                f"Cannot read {path}, row {number + 1}: {error}.\n"
                'Put text that holds a separator or a quote in "quotes", with its own ones doubled.'
            ) from error


def cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, strict=True), [])
    except csv.Error:
        return line.rstrip("\n").split(separator)


def _header(lines: list[str], choose: Choose) -> Layout:
    """The first row that names the wanted columns: the lines up to its end, separator and names."""
    found, refusals = [], []
    for separator in "\x1f,;\t|":  # a lone column has no separator, so its commas are text
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for row in rows:
            names = [_name(cell) for cell in row]
            try:
                choose([name for name in names if name])
                found.append((rows.line_num, separator, names))
            except UnmixError as refusal:
                refusals.append((sum(map(bool, names)) < 2, rows.line_num, refusal))
    if not found:
        raise min(refusals, key=lambda one: one[:2])[2]  # about the first row like a header
    return min(found, key=lambda one: (one[0], -len(one[2])))


def _parquet(path: Path, choose: Choose) -> Iterator[Row]:
    with _database() as db:
        file = [glob.escape(str(path.resolve()))]
        columns = db.execute("FROM read_parquet(?) LIMIT 0", file).description
        numbers = {_name(column[0]): i + 1 for i, column in enumerate(columns)}
        names = choose(list(numbers))
        query = f"SELECT {', '.join(f'#{numbers[name]}' for name in names)} FROM read_parquet(?)"
        yield from (dict(zip(names, row, strict=True)) for row in _fetch(db.execute(query, file)))


def _database() -> Any:
    return duckdb.connect(config={"threads": 1}).execute("SET enable_progress_bar = false")


def _fetch(result: Any) -> Iterator[tuple[Any, ...]]:
    while rows := result.fetchmany(256):
        yield from rows


@contextmanager
def _as_utf8(path: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "table" + kind(path))
        with open_text(path) as text, copy.open("w", encoding="utf-8", newline="") as file:
            shutil.copyfileobj(text, file)
        yield str(copy)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UnmixError(
            f"{path} changes encoding part of the way in. Save it as UTF-8."
        ) from error
    except (
        OSError,
        EOFError,
        zlib.error,
        ValueError,
        RecursionError,
        duckdb.Error,
        SafetensorError,
    ) as error:
        raise UnmixError(f"Cannot read {path}: {first_line(error)}") from error
