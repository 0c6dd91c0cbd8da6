"""Judges: each maps questions to verdicts. A class here with a `name` is a `--judge`."""

from pathlib import Path

import torch

from unmix.chat.chat import SERVICES, Chat
from unmix.chat.options import ChatOptions
from unmix.core.errors import UnmixError
from unmix.core.options import built_in_classes, from_file
from unmix.judges.file import FileJudge
from unmix.judges.language import ChatJudge
from unmix.judges.question import Judge


def load_judge(
    judge: str | Judge, options: ChatOptions, replies: Path, device: torch.device
) -> Judge:
    """A language model's replies are kept in the folder `replies`."""
    if isinstance(judge, Judge):
        if not hasattr(judge, "name"):
            raise UnmixError(f"{type(judge).__name__} needs a `name`, to store its scores under.")
        return judge
    if not isinstance(judge, str):
        raise UnmixError("A judge is a name, or an instance of a subclass of unmix.Judge.")
    kind, colon, rest = judge.partition(":")
    if kind == "file" and colon:
        return FileJudge(rest)
    if kind in SERVICES:
        return ChatJudge(Chat(judge, options, replies, device))
    named = built_in_classes(__name__)
    found = from_file(judge, "judge") if ".py:" in judge else named.get(judge)
    if isinstance(found, type) and issubclass(found, Judge):
        return load_judge(found.on(device), options, replies, device)
    choices = ", ".join([*named, *(f"{service}:MODEL" for service in SERVICES), "file:PATH"])
    raise UnmixError(f"There is no judge '{judge}'.\nUse {choices}, or your own as FILE.py:CLASS.")
