"""From verdicts to scores, each beside the random dictionary's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unmix.core.display import Result, Table, cell
from unmix.core.stats import Estimate, Ratio, share
from unmix.evals.trial import SHOWN, Trial
from unmix.judges.question import Verdict

# Each score's task and title.
SCORES = {
    "sort_random": ("sort_random", "Sort, random pairs"),
    "sort_nearest": ("sort_nearest", "Sort, nearest pairs"),
    "contrastive": ("contrastive", "Contrastive"),
    "contrastive_weighted": ("contrastive", "Contrastive, weighted"),
}
MIN_CLUSTERS = 10  # a bootstrap over fewer is too narrow to support a claim


@dataclass(frozen=True)
class Task:
    """One dictionary's trials of one kind, and the pairs skipped for want of a fair question."""

    trials: list[Trial]
    verdicts: list[Verdict]
    skipped: int

    def answered(self) -> list[tuple[Trial, Verdict]]:
        return [(t, v) for t, v in zip(self.trials, self.verdicts, strict=True) if v.choice]

    def about(self, latents: np.ndarray) -> "Task":
        """The trials whose first latent is in the mask."""
        kept = [i for i, trial in enumerate(self.trials) if latents[trial.latents[0]]]
        return Task([self.trials[i] for i in kept], [self.verdicts[i] for i in kept], 0)

    def ratio(self, weighted: bool) -> Ratio | None:
        answered = self.answered()
        weights = [trial.strength if weighted else 1.0 for trial, _ in answered]
        right = [w * (t.answer == v.choice) for w, (t, v) in zip(weights, answered, strict=True)]
        return Ratio.of(right, weights, [t.cluster for t, _ in answered]) if answered else None


@dataclass(frozen=True)
class Controls:
    questions: int
    unanswered: int
    skipped: int
    chose_first: Estimate | None  # option 1 is right in half of the questions

    @classmethod
    def of(cls, task: Task) -> "Controls":
        choices = [verdict.choice for _, verdict in task.answered()]
        first = share(choices.count(1), len(choices)) if choices else None
        return cls(len(task.trials), len(task.trials) - len(choices), task.skipped, first)


Scores = dict[str, Estimate | None]  # None where nothing could be asked


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """`gain` is `scores` minus `baseline`, the random dictionary at equal L0.

    `dense_tasks` holds the questions on which a dense latent fired, if those were asked for.
    """

    judge: str
    judge_description: str
    pairs: str
    seed: int
    scores: Scores
    baseline: Scores
    gain: Scores
    too_rare: Estimate
    baseline_too_rare: Estimate
    controls: dict[str, Controls]
    baseline_controls: dict[str, Controls]
    tasks: dict[str, Task]
    baseline_tasks: dict[str, Task]
    dense_tasks: dict[str, Task]

    def ratio(self, score: str) -> Ratio | None:
        return self.tasks[SCORES[score][0]].ratio(score == "contrastive_weighted")

    @property
    def unanswered(self) -> int:
        return sum(
            c.unanswered for side in (self.controls, self.baseline_controls) for c in side.values()
        )

    def clear(self, score: str) -> bool:
        """Whether the interval of the gain over the baseline lies above zero."""
        return (gain := self.gain[score]) is not None and gain.low > 0

    def verdict(self, score: str) -> str:
        if (gain := self.gain[score]) is None:
            return "too few answers"
        if self.clear(score):
            return "clear of baseline"
        return "BELOW baseline" if gain.high < 0 else "NOT clear of baseline"

    def tables(self) -> list[Table]:
        rows = [
            [
                title,
                cell(self.scores[key], ".2f"),
                cell(self.baseline[key], ".2f"),
                self.verdict(key),
            ]
            for key, (_, title) in SCORES.items()
        ]
        columns = ["Accuracy [95%]", "Dictionary", "Random", "Verdict"]
        return [Table(f"Interpretability (judge: {self.judge})", columns, rows, self.notes())]

    def notes(self) -> list[str]:
        notes = [
            self.judge_description,
            f"{self.too_rare.value:.1%} of latents were too rare to ask about (random dictionary: "
            f"{self.baseline_too_rare.value:.1%}): under {SHOWN} distinct examples, or silent on "
            "the held-out text.",
        ]
        if self.unanswered:
            notes.append(f"The judge left {self.unanswered:,} questions unanswered and unscored.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        """Without the single trials, which stay in the run folder."""
        return {key: value for key, value in super().to_dict().items() if "tasks" not in key}


def compare(tasks: Sequence[dict[str, Task]]) -> tuple[Scores, Scores, Scores]:
    """The scores of a dictionary's tasks, those of its baseline's, and their differences."""
    scores, baseline, gain = Scores(), Scores(), Scores()
    for key, (task, _) in SCORES.items():
        ours, theirs = (side[task].ratio(key == "contrastive_weighted") for side in tasks)
        scores[key], baseline[key] = (side.accuracy() if side else None for side in (ours, theirs))
        gain[key] = None
        if ours and theirs and min(len(set(r.clusters)) for r in (ours, theirs)) >= MIN_CLUSTERS:
            gain[key] = ours.minus(theirs, paired=task == "contrastive")
    return scores, baseline, gain
