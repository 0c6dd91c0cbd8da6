"""`unmix pairs`: contrastive pairs for the user's own concepts."""

import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unmix.chat.chat import Chat
from unmix.chat.options import ChatOptions
from unmix.chat.spending import Quote
from unmix.core import store
from unmix.core.display import Result, Table
from unmix.core.errors import UnmixError
from unmix.core.hardware import pick_device
from unmix.core.options import count
from unmix.evals import pair_writing
from unmix.evals.pairs import MAX_LENGTH, MAX_PAIRS, Pair
from unmix.inputs import files
from unmix.studies.folder import Device

REPLIES = ".unmix-replies"  # beside the file, so that a second list asks only for what is new


@dataclass(frozen=True, repr=False)
class WrittenPairs(Result):
    """`rejected` counts replies by reason; `missing` lists the concepts left with no pair."""

    author: str
    file: Path
    pairs: list[Pair]
    rejected: dict[str, int]
    missing: list[str]

    def tables(self) -> list[Table]:
        rows = [[pair.concept, pair.positive, pair.negative] for pair in self.pairs[:10]]
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in self.rejected.items())
        notes = [f"{len(self.pairs):,} pairs are in {self.file}. Rejected: {reasons or 'none'}."]
        notes += [f"No pair for: {', '.join(self.missing[:20])}."] * bool(self.missing)
        notes.append("Only their form was checked. Read them before you pass them to --pairs.")
        return [
            Table(f"Pairs written by {self.author}", ["Concept", "With", "Without"], rows, notes)
        ]


def write_pairs(
    concepts: str | Path | Iterable[str],
    *,
    judge: str,
    out: str | Path,
    each: int = 3,
    dry_run: bool = False,
    device: Device = None,
    **options: Any,
) -> WrittenPairs | Quote:
    """Have a language model write `each` pairs for every concept into the new .jsonl file `out`.

    A concept may be a file: text with one a line, or a table with a column named concept.
    """
    path, each = Path(out).expanduser(), count(each, "each", len(pair_writing.SETTINGS))
    if path.exists() or path.suffix.lower() != ".jsonl":
        raise UnmixError(f"--out must be a new file that ends in .jsonl, unlike {path}.")
    given = [concepts] if isinstance(concepts, str | Path) else concepts
    listed = filter(None, (name.strip() for one in given for name in _concepts(one)))
    names = list(dict.fromkeys(listed))
    if not 0 < len(names) * each <= MAX_PAIRS or max(map(len, names)) > MAX_LENGTH:
        raise UnmixError(
            f"Give 1 to {MAX_PAIRS // each:,} concepts, of up to {MAX_LENGTH:,} characters each."
        )
    chat = Chat(judge, ChatOptions(**options), path.with_name(REPLIES), pick_device(device))
    asked = [(name, setting) for name in names for setting in pair_writing.SETTINGS[:each]]
    prompts = [pair_writing.prompt(*one) for one in asked]
    if dry_run:
        return chat.quote(prompts)
    found = [*map(pair_writing.pair, (name for name, _ in asked), chat.ask(prompts))]
    pairs = [*dict.fromkeys(one for one in found if isinstance(one, Pair))]
    rejected = Counter(one for one in found if isinstance(one, str))
    rejected += Counter(repeated=len(found) - rejected.total() - len(pairs))
    if not pairs:
        raise UnmixError(f"{chat.name} wrote no usable pair: {dict(rejected)}. Try a larger model.")
    with store.atomic(path) as scratch:
        rows = (json.dumps(vars(p) | {"written_by": chat.name}, ensure_ascii=False) for p in pairs)
        scratch.write_text("".join(f"{row}\n" for row in rows), "utf-8")
    missing = sorted(set(names) - {pair.concept for pair in pairs})
    return WrittenPairs(chat.name, path.resolve(), pairs, dict(rejected), missing)


def _concepts(given: str | Path) -> list[str]:
    if isinstance(given, str) and files.kind(Path(given)) not in files.TEXT + files.TABLES:
        if os.path.isfile(given):  # noqa: PTH113, as Path raises on a long concept
            raise UnmixError(f"Cannot read concepts from {given}. Save it as .txt or .csv.")
        return [given]
    if files.kind(path := Path(given).expanduser()) in files.TEXT:
        with files.open_text(path) as text:
            return list(files.lines_of(text, path))

    choose = files.columns(path, ["concept"])
    return [str(row["concept"] or "") for row in files.read_rows(path, choose)]
