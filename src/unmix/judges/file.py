"""A judge that writes its questions to a file, for a person or another system to answer."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from unmix.core import store
from unmix.core.display import Result, Table
from unmix.core.errors import UnmixError
from unmix.inputs import files
from unmix.judges import prompts
from unmix.judges.question import UNANSWERED, Judge, Question, Verdict

INSTRUCTIONS = "Write 1 or 2 after each answer line below, save, and run the same command again."


@dataclass(frozen=True, repr=False)
class Waiting(Result):
    """The questions are written, and have no answers yet."""

    file: Path
    questions: int

    def tables(self) -> list[Table]:
        then = "Fill in each answer with 1 or 2, and run the same command again."
        return [Table(f"{self.questions:,} questions wait in {self.file}", [], [], [then])]


class Unanswered(UnmixError):
    def __init__(self, waiting: Waiting) -> None:
        super().__init__(str(waiting))
        self.waiting = waiting


class FileJudge(Judge):
    """An existing file is only ever read."""

    description = "The answers were read from a file."
    repeatable = False

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.name, self.answers = f"file:{self.path.name}", dict[str, Verdict]()
        self.readable = files.kind(self.path) in files.TEXT
        if not (self.path.exists() or self.path.suffix.lower() in (*files.TEXT, ".jsonl")):
            raise UnmixError("Name a file: judge's file .md or .txt for a person, or .jsonl.")

    @property
    def identity(self) -> str:
        return str(self.path.resolve())

    def prepare(self, questions: Iterable[Question]) -> None:
        by_id = {_id(question): question for question in questions}
        if not self.path.exists():
            with store.atomic(self.path) as scratch, scratch.open("w", encoding="utf-8") as file:
                # Sorted by hash, so that neither answers nor dictionaries come in any pattern.
                file.writelines(self._written(sorted(by_id.items())))
        for key, answer, reason in self._from_text() if self.readable else self._from_table():
            if key not in by_id:
                raise UnmixError(
                    f"{self.path} holds another question ({key[:20]}) than those asked now.\n"
                    "Repeat the settings that wrote it, or name a new file."
                )
            if answer and not (choice := prompts.choice(answer)):
                raise UnmixError(
                    f"{self.path}: the answer to {key} is {answer[:40]!r}, not 1 or 2."
                )
            if answer and self.answers.setdefault(key, Verdict(choice, reason)).choice != choice:
                raise UnmixError(f"{self.path} gives two different answers to {key}.")
        if not self.answers:
            raise Unanswered(Waiting(self.path.resolve(), len(by_id)))

    def __call__(self, questions: Sequence[Question]) -> list[Verdict]:
        return [self.answers.get(_id(one), Verdict(None, "", UNANSWERED)) for one in questions]

    def _written(self, questions: list[tuple[str, Question]]) -> Iterator[str]:
        if self.readable:
            yield f"# Questions\n\n{prompts.ABOUT}\n\n{INSTRUCTIONS}\n"
        for number, (key, question) in enumerate(questions, 1):
            if self.readable:  # fenced, so that a Markdown viewer shows the text as text
                yield f"\n## {number} of {len(questions)} ({key})\n\n"
                yield f"```\n{prompts.body(question)}\n```\n\nANSWER: \n"
            else:
                row = {"id": key, "answer": None, "prompt": prompts.prompt(question)}
                yield json.dumps(row | store.plain(question)) + "\n"

    def _from_text(self) -> Iterator[tuple[str, str, str]]:
        key = None
        with files.open_text(self.path) as text:
            for line in files.lines_of(text, self.path):
                if heading := re.match(r"[#\s]*\d+ of \d+ \((\w+)\)", line):
                    key = heading[1]
                elif key and (found := re.match(r"(?i)[\s*]*answer[\s*]*:(.*)", line)):
                    yield key, found[1].strip(), ""
        if not key:
            raise UnmixError(f"{self.path} holds no questions. Name a new file.")

    def _from_table(self) -> Iterator[tuple[str, str, str]]:
        choose = files.columns(self.path, ["id", "answer"], ["reason"])
        for row in files.read_rows(self.path, choose):
            cells = (row.get(name) for name in ("id", "answer", "reason"))
            key, answer, reason = ("" if cell is None else str(cell).strip() for cell in cells)
            if key or answer:
                yield key.lower(), answer, reason


def _id(question: Question) -> str:
    """Starts with a letter, so that a spreadsheet keeps it as it is."""
    return "q" + hashlib.sha256(ascii(question).encode()).hexdigest()[:15]
