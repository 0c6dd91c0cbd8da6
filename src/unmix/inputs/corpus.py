"""From a source to rows of tokens on disk: deduplicated, shuffled, and split for holding out.

Documents go through a temporary SQLite table keyed by a hash of their content. Reading it in key
order is the shuffle, a repeated key is a duplicate, and dropping the high keys leaves a fair
sample of a corpus larger than the job needs. Memory does not depend on the size of the corpus.
"""

import json
import math
import sqlite3
import struct
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unmix.core import store
from unmix.core.display import progress
from unmix.core.errors import UnmixError
from unmix.inputs.sources import Source
from unmix.inputs.tokenizer import Document, Tokenizer

HELD_OUT = 0.05
CHARACTERS = 12  # kept for each token wanted; prose needs about 4.5


@dataclass(frozen=True)
class Summary:
    """What was read. `key` names the content and every choice that shaped it."""

    key: str
    name: str
    context: int
    duplicates: int
    overlap: int
    rows: tuple[int, int] | None = None  # to train on, and held out

    def notes(self) -> list[str]:
        dropped = {
            "repeated another exactly and were read once": self.duplicates,
            "are also in the held-out text and were not trained on": self.overlap,
        }
        return [f"{count:,} documents {why}." for why, count in dropped.items() if count]


class Rows:
    """A file of int32 [row, 2, context]: each token's id, and the number of its document."""

    def __init__(self, path: Path, context: int) -> None:
        self.path, self.context = path, context
        self.count = path.stat().st_size // (8 * context)

    def take(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        """Ids and document numbers, each [len(rows), context]."""
        stored = np.memmap(self.path, "<i4", "r", shape=(self.count, 2, self.context))
        ids, documents = torch.from_numpy(np.array(stored[rows], np.int64)).unbind(1)
        return ids, documents


@dataclass(frozen=True)
class Corpus:
    folder: Path
    summary: Summary

    @property
    def train(self) -> Rows:
        return Rows(self.folder / "train.bin", self.summary.context)

    @property
    def heldout(self) -> Rows:
        return Rows(self.folder / "heldout.bin", self.summary.context)

    @classmethod
    def open(cls, folder: Path) -> "Corpus":
        found = cls(folder, store.load_json(folder / "corpus.json", Summary))
        if found.summary.rows not in (None, (found.train.count, found.heldout.count)):
            raise UnmixError(f"The tokens in {folder} are cut short. Restore them from a copy.")
        return found


def tokenise(
    source: Source,
    heldout: Source | None,
    tokenizer: Tokenizer,
    folder: Path,
    *,
    key: str,
    context: int,
    tokens: int,
    heldout_tokens: int,
) -> Corpus:
    """Write up to `tokens` for training and `heldout_tokens`, unless `folder` has them already.

    Without a `heldout` source, about 5% of the text is set aside.
    """
    with suppress(UnmixError, FileNotFoundError):  # damaged tokens are written again
        if (found := Corpus.open(folder)).summary.key == key:
            return found
    (folder / "corpus.json").unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    with _database(folder) as db:
        enough = CHARACTERS * max(tokens, int(heldout_tokens / HELD_OUT / 2))
        duplicates, overlap = _spool(db, "text", source, enough), 0
        if heldout:
            _spool(db, "given", heldout, CHARACTERS * heldout_tokens * 8)
            overlap = db.execute("DELETE FROM text WHERE key IN (SELECT key FROM given)").rowcount
            train, held = "text", "given"
        else:
            column, last = _split(db)
            train, held = (f"text WHERE {column} {side} {last}" for side in (">", "<="))
        rows = (
            _write(folder / "train.bin", _read(db, train), tokenizer, context, tokens).count,
            # More than will be measured, so that what is measured is spread over many documents.
            _write(
                folder / "heldout.bin", _read(db, held), tokenizer, context, 8 * heldout_tokens
            ).count,
        )
    summary = Summary(key, source.name, context, duplicates, overlap, rows)
    store.save_json(folder / "corpus.json", summary)
    return Corpus(folder, summary)


def first_rows(source: Source, tokenizer: Tokenizer, path: Path, context: int, tokens: int) -> Rows:
    """The start of a source, for a quick look that does not read the rest."""
    documents = (document for work in source.works(CHARACTERS * tokens) for document in work)
    if not (rows := _write(path, documents, tokenizer, context, tokens)).count:
        raise UnmixError(f"There is too little text: {source.name} has under {context} tokens.")
    return rows


@contextmanager
def _database(folder: Path) -> Iterator[sqlite3.Connection]:
    try:
        with (
            tempfile.TemporaryDirectory(prefix=".shuffle-", dir=folder) as scratch,
            closing(sqlite3.connect(Path(scratch, "documents.db"))) as db,
        ):
            db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            yield db
    except sqlite3.OperationalError as error:  # its way of saying that the disk is full
        raise OSError(str(error)) from error


def _spool(db: sqlite3.Connection, table: str, source: Source, enough: int) -> int:
    """Fill a table with a fair sample of `enough` characters, or all. Counts the duplicates."""
    db.execute(f"CREATE TABLE {table} (key INT UNIQUE, work INT, size INT, body TEXT)")
    limit, held, documents, duplicates = 2**63 - 1, 0, 0, 0
    with progress("Reading text", None):
        for work in source.works(enough):
            first = None
            for document in work:
                text = json.dumps(document, ensure_ascii=False, default=str)
                body = text.encode(errors="replace")  # JSON can hold half a surrogate pair
                # Two independent hashes: which documents are kept must not decide their side.
                key, side = (half >> 1 for half in struct.unpack(">2Q", sha256(body).digest()[:16]))
                first, documents = first or side, documents + 1
                if key > limit:
                    continue
                row = key, first, len(text), body
                if db.execute(f"INSERT OR IGNORE INTO {table} VALUES (?,?,?,?)", row).rowcount:
                    held += len(text)
                else:
                    duplicates += 1
                if held > 2 * enough:
                    limit, held = _shrink(db, table, enough)
    if not documents:
        raise UnmixError(f"{source.name} is empty: it holds no text.")
    return duplicates


def _shrink(db: sqlite3.Connection, table: str, enough: int) -> tuple[int, int]:
    """Keep the lowest keys that hold `enough`. Returns the last of them and their size."""
    limit = held = 0
    with closing(db.execute(f"SELECT key, size FROM {table} ORDER BY key")) as rows:
        for count, (limit, size) in enumerate(rows):  # noqa: B007
            if (held := held + size) >= enough and count >= 40:
                break
    db.execute(f"DELETE FROM {table} WHERE key > ?", [limit])
    return limit, held


def _split(db: sqlite3.Connection) -> tuple[str, int]:
    """Held-out documents are those whose `column` is at most the value returned with it.

    The pieces of a long file or row stay on one side, unless that would hold out over a fifth.
    """
    (total,) = db.execute("SELECT sum(size) FROM text").fetchone()
    for column in ("work", "key"):
        held = last = 0
        query = f"SELECT {column}, sum(size) FROM text GROUP BY 1 ORDER BY 1"
        for count, (last, size) in enumerate(db.execute(query), 1):  # noqa: B007
            if (held := held + size) >= HELD_OUT * total and count >= 2:
                break
        if held <= total / 5:
            break
    return column, last


def _read(db: sqlite3.Connection, selection: str) -> Iterator[Document]:
    return (
        json.loads(body) for (body,) in db.execute(f"SELECT body FROM {selection} ORDER BY key")
    )


def _write(
    path: Path, documents: Iterator[Document], tokenizer: Tokenizer, context: int, tokens: int
) -> Rows:
    wanted = math.ceil(tokens / context)
    with (
        store.atomic(path) as scratch,
        scratch.open("wb") as file,
        progress(f"Tokenising {path.stem}", wanted) as advance,
    ):
        for row in islice(_pack(documents, tokenizer, context), wanted):
            file.write(np.array(row, "<i4").tobytes())
            advance(1)
    return Rows(path, context)


def _pack(
    documents: Iterator[Document], tokenizer: Tokenizer, context: int
) -> Iterator[tuple[list[int], list[int]]]:
    """Full rows. Each starts with BOS, and one more BOS stands between two documents."""
    ids: list[int] = []
    owners: list[int] = []
    batches = iter(lambda: list(islice(documents, 64)), [])
    for number, document in enumerate(d for batch in batches for d in tokenizer.encode(batch)):
        done = 0
        while done < len(document):
            start = [tokenizer.marker] * (done == 0 if ids else tokenizer.bos)
            part = document[done : done + context - len(ids) - len(start)]
            ids += start + part
            owners += [number] * (len(start) + len(part))
            done += len(part)
            if len(ids) == context:
                yield ids, owners
                ids, owners = [], []
