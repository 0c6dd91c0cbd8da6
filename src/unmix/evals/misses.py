"""A second look at a judge's misses. If a person fails them too, the latent is at fault."""

import random
from dataclasses import dataclass
from typing import Any

from unmix.core.display import Result, Table, cell
from unmix.core.stats import Estimate
from unmix.evals.scores import SCORES, Evaluation
from unmix.evals.task import Task
from unmix.evals.trial import Trial


@dataclass(frozen=True, repr=False)
class SecondLook(Result):
    """How `judge` did on a sample of the questions that `missed_by` got wrong."""

    judge: str
    missed_by: str
    scores: dict[str, Estimate | None]
    tasks: dict[str, Task]

    def tables(self) -> list[Table]:
        rows = [
            [
                SCORES[name][1],
                f"{len(task.marks())} of {len(task.trials)}",
                cell(self.scores[name], ".2f"),
                "0.50",
                _reading(self.scores[name]),
            ]
            for name, task in self.tasks.items()
        ]
        columns = ["Eval", "Answered", "Accuracy [95%]", "Chance", "These misses are"]
        return [Table(f"{self.judge} on the misses of {self.missed_by}", columns, rows)]

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != "tasks"}


def sample_misses(evaluation: Evaluation, count: int, seed: int) -> dict[str, list[Trial]]:
    """Up to `count` for each eval, half with each answer: a judge's taste for one position would
    otherwise give the answers away."""
    found = {}
    for name, task in evaluation.tasks.items():
        wrong = [trial for trial, _ in task.misses()]
        chosen = random.Random(seed).sample(wrong, min(count, len(wrong)))
        found[name] = [t if t.answer == 1 + i % 2 else t.swapped() for i, t in enumerate(chosen)]
    return found


def _reading(score: Estimate | None) -> str:
    return "n/a" if not score else "answerable" if score.low > 0.5 else "not shown to be answerable"
