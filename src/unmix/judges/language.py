"""A language model as the judge."""

import hashlib
from collections.abc import Iterable, Sequence

from unmix.chat.chat import Chat
from unmix.judges import prompts
from unmix.judges.question import Judge, Question, Verdict


class ChatJudge(Judge):
    description = "A language model reads each question afresh, gives its reasons, and answers."
    repeatable = False  # the saved replies decide, and reading them again costs nothing

    def __init__(self, chat: Chat) -> None:
        self.chat, self.name = chat, chat.name

    @property
    def identity(self) -> str:
        wording = prompts.prompt(Question(((),), ("", ""))).encode()
        return f"{self.chat.identity} {hashlib.sha256(wording).hexdigest()}"

    def check(self) -> None:
        self.chat.check()

    def prepare(self, questions: Iterable[Question]) -> None:
        self.chat.fetch(map(prompts.prompt, questions))

    def __call__(self, questions: Sequence[Question]) -> list[Verdict]:
        return [*map(prompts.verdict, self.chat.ask([*map(prompts.prompt, questions)]))]
