"""One dictionary's trials of one kind with their verdicts, and the controls on them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from unmix.core.stats import Estimate, Ratio
from unmix.evals.trial import Trial
from unmix.judges.question import UNANSWERED, Verdict
from unmix.surveys.survey import BANDS


@dataclass(frozen=True)
class Task:
    """`skipped` counts the pairs that had no fair question.

    Where they were asked for, `swapped` has the verdicts with the options in the other order,
    numbered as in the trial, and `blind` has those given without examples.
    """

    trials: list[Trial]
    verdicts: list[Verdict]
    skipped: int
    swapped: list[Verdict] = field(default_factory=list)
    blind: list[Verdict] = field(default_factory=list)

    def each(self) -> list[tuple[Trial, list[Verdict]]]:
        """Each trial with its verdicts in one order or both."""
        orders = [self.verdicts, self.swapped] if self.swapped else [self.verdicts]
        return [(trial, own) for trial, *own in zip(self.trials, *orders, strict=True)]

    def marks(self) -> list[tuple[Trial, int, int]]:
        """The trials that have an answer, with the numbers right and answered."""
        choices = ((t, [v.choice for v in own if v.choice]) for t, own in self.each())
        return [(t, own.count(t.answer), len(own)) for t, own in choices if own]

    def misses(self) -> list[tuple[Trial, Verdict]]:
        """The trials that were wrong as drawn, whatever the judge said of the other order."""
        both = zip(self.trials, self.verdicts, strict=True)
        return [(trial, verdict) for trial, verdict in both if verdict.choice == 3 - trial.answer]

    def where(self, keep: Callable[[Trial], bool]) -> "Task":
        kept = [i for i, trial in enumerate(self.trials) if keep(trial)]
        verdicts, swapped = ([own[i] for i in kept if own] for own in (self.verdicts, self.swapped))
        return Task([self.trials[i] for i in kept], verdicts, 0, swapped)

    def ratio(self, weighted: bool = False) -> Ratio | None:
        rows = [
            (weight * right, weight * answered, trial.cluster)
            for trial, right, answered in self.marks()
            for weight in [trial.strength if weighted else 1.0]
        ]
        return Ratio.of(*zip(*rows, strict=True)) if rows else None

    def accuracy(self, weighted: bool = False) -> Estimate | None:
        return ratio.accuracy() if (ratio := self.ratio(weighted)) else None

    def bounds(self, weighted: bool) -> tuple[float, float] | None:
        """The accuracy if every missing answer had been wrong, and if right."""
        asked = [(t.strength if weighted else 1, t, v) for t, own in self.each() for v in own]
        total = sum(weight for weight, _, _ in asked)
        right = sum(weight for weight, t, v in asked if v.choice == t.answer)
        missing = sum(weight for weight, _, v in asked if not v.choice)
        return (right / total, (right + missing) / total) if missing else None


@dataclass(frozen=True)
class Controls:
    """`unanswered` counts each order, and `failures` splits it by kind.

    `bands` has the accuracy by quarter of the latent's maximum, the faintest first.
    """

    questions: int
    unanswered: int
    failures: dict[str, int]
    skipped: int
    chose_first: Estimate | None  # option 1 is right in half of the questions
    orders_agree: Estimate | None
    no_examples: Estimate | None
    no_examples_unanswered: int
    bands: list[Estimate | None]

    @classmethod
    def of(cls, task: Task) -> "Controls":
        each = task.each()
        failures = Counter(v.failure or UNANSWERED for _, own in each for v in own if not v.choice)
        choices = [(trial, [v.choice for v in own]) for trial, own in each]
        return cls(
            questions=len(task.trials),
            unanswered=failures.total(),
            failures=dict(failures),
            skipped=task.skipped,
            chose_first=rate(
                [(t, c == first) for t, own in choices for first, c in enumerate(own, 1) if c]
            ),
            orders_agree=rate(
                [(t, own[0] == own[1]) for t, own in choices if own[1:] and all(own)]
            ),
            no_examples=Task(task.trials, task.blind, 0).accuracy() if task.blind else None,
            no_examples_unanswered=sum(not verdict.choice for verdict in task.blind),
            bands=[_band(task, band).accuracy() for band in range(BANDS)],
        )


def rate(outcomes: list[tuple[Trial, float]]) -> Estimate | None:
    """The mean of outcomes from 0 to 1, with an interval that respects the trials' clusters."""
    values, clusters = [value for _, value in outcomes], [trial.cluster for trial, _ in outcomes]
    return Ratio.of(values, 1, clusters).accuracy() if outcomes else None


def _band(task: Task, band: int) -> Task:
    return task.where(lambda trial: min(int(trial.strength * BANDS), BANDS - 1) == band)
