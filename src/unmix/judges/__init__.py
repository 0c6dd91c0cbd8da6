"""Judges: each maps questions to verdicts."""

from pathlib import Path

import torch

from unmix.chat.chat import SERVICES, Chat
from unmix.chat.options import ChatOptions
from unmix.core.errors import UnmixError
from unmix.judges.file import FileJudge
from unmix.judges.language import ChatJudge
from unmix.judges.local import LocalJudge
from unmix.judges.overlap import OverlapJudge
from unmix.judges.question import Judge


def load_judge(
    judge: str | Judge, options: ChatOptions, replies: Path, device: torch.device
) -> Judge:
    """A language model's replies are kept in the folder `replies`."""
    if isinstance(judge, Judge):
        return judge
    if not isinstance(judge, str):
        raise UnmixError("A judge is a name, or an instance of a subclass of unmix.Judge.")
    match judge.partition(":"):
        case ("local", "", ""):
            return LocalJudge(device)
        case ("overlap", "", ""):
            return OverlapJudge()
        case ("file", ":", path):
            return FileJudge(path)
        case (service, _, _) if service in SERVICES:
            return ChatJudge(Chat(judge, options, replies, device))
    models = ", ".join(f"{service}:MODEL" for service in SERVICES)
    raise UnmixError(f"There is no judge '{judge}'.\nUse local, overlap, {models} or file:PATH.")
