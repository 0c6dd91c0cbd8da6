"""Judges: each maps questions to verdicts."""

import torch

from unmix.core.errors import UnmixError
from unmix.judges.local import LocalJudge
from unmix.judges.question import Judge


def load_judge(judge: str | Judge, device: torch.device) -> Judge:
    if not isinstance(judge, str):
        return judge
    if judge != "local":
        raise UnmixError(f"There is no judge '{judge}'. The choices are: local.")
    return LocalJudge(device)
