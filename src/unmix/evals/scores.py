"""From verdicts to scores, each beside the random dictionary's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from unmix.core.display import Result, Table, cell
from unmix.core.stats import Estimate, Ratio
from unmix.evals.agreement import Agreement
from unmix.evals.task import Controls, Task
from unmix.evals.trial import SHOWN

# Each score's task and title.
SCORES = {
    "sort_random": ("sort_random", "Sort, random pairs"),
    "sort_nearest": ("sort_nearest", "Sort, nearest pairs"),
    "contrastive": ("contrastive", "Contrastive"),
    "contrastive_weighted": ("contrastive", "Contrastive, weighted"),
}
MIN_CLUSTERS = 10  # a bootstrap over fewer is too narrow to support a claim


Scores = dict[str, Estimate | None]  # None where nothing could be asked
Bounds = dict[str, tuple[float, float] | None]  # None where no answer is missing


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """`gain` is `scores` minus `baseline`, the random dictionary at equal L0.

    `bounds` takes the missing answers as all wrong, and as all right. `dense_tasks` holds the
    questions on which a dense latent fired, if those were asked for. `agreement` is with the run's
    other evals, and is worked out when they are read.
    """

    judge: str
    judge_description: str
    pairs: str
    seed: int
    scores: Scores
    baseline: Scores
    gain: Scores
    bounds: Bounds
    baseline_bounds: Bounds
    too_rare: Estimate
    baseline_too_rare: Estimate
    controls: dict[str, Controls]
    baseline_controls: dict[str, Controls]
    tasks: dict[str, Task]
    baseline_tasks: dict[str, Task]
    dense_tasks: dict[str, Task]
    agreement: list[Agreement] = field(default_factory=list)

    def ratio(self, score: str) -> Ratio | None:
        return self.tasks[SCORES[score][0]].ratio(score == "contrastive_weighted")

    @property
    def failures(self) -> Counter[str]:
        every = [*self.controls.values(), *self.baseline_controls.values()]
        return sum((Counter(controls.failures) for controls in every), Counter())

    @property
    def unanswered(self) -> int:
        return self.failures.total()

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
        scores = Table(f"Interpretability (judge: {self.judge})", columns, rows, self.notes())
        return [scores, *(t for t in (self._bounds_table(), self._agreement_table()) if t.rows)]

    def _bounds_table(self) -> Table:
        rows = [
            [title, *("{:.2f} to {:.2f}".format(*one) if one else "none missing" for one in both)]
            for key, (_, title) in SCORES.items()
            if any(both := (self.bounds[key], self.baseline_bounds[key]))
        ]
        title = "If the missing answers were all wrong, or all right"
        return Table(title, ["Accuracy", "Dictionary", "Random"], rows)

    def _agreement_table(self) -> Table:
        rows = [
            [a.judge, SCORES[a.task][1], f"{a.same:.2f} ({a.expected:.2f})", f"{a.lead:+.2f}"]
            for a in self.agreement
        ]
        columns = ["Other judge", "Eval", "Same answer (if independent)", "This judge's lead"]
        return Table("Agreement on the same questions", columns, rows)

    def notes(self) -> list[str]:
        notes = [
            self.judge_description,
            f"{self.too_rare.value:.1%} of latents were too rare to ask about (random dictionary: "
            f"{self.baseline_too_rare.value:.1%}): under {SHOWN} distinct examples, or silent on "
            "the held-out text.",
        ]
        if self.unanswered:
            kinds = ", ".join(f"{n:,} {kind}" for kind, n in self.failures.most_common())
            notes.append(f"The judge left {self.unanswered:,} questions unscored: {kinds}.")
        if missing := self.controls["contrastive"].no_examples_unanswered:
            notes.append(
                f"The judge gave no answer to {missing:,} control questions without examples."
            )
        if self.failures["cut off"]:
            notes.append(
                "A higher --reply-tokens asks again for just the replies that were cut off."
            )
        if (blind := self.controls["contrastive"].no_examples) and blind.low > 0.5:
            notes.append(
                f"With no examples the judge scores {blind:.2f} on contrastive questions, so the "
                "sentences themselves give part of the answer away."
            )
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
