"""How two judges' answers to the same questions relate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from unmix.core.stats import Estimate, Ratio
from unmix.evals.task import Task, rate
from unmix.judges.question import Verdict


@dataclass(frozen=True)
class Agreement:
    """With the other `judge`. `expected` is the agreement if their errors were independent, and
    `lead` is this judge's accuracy minus the other's."""

    judge: str
    task: str
    same: Estimate
    expected: float
    lead: Estimate


def agreements(
    ours: Mapping[str, Task], judge: str, theirs: Mapping[str, Task]
) -> Iterator[Agreement]:
    """On the questions that both answered, order by order. A judge that was asked in one order
    counts as giving that answer in both."""
    for name, task in ours.items():
        other = dict(theirs[name].each())
        both = [
            (trial, a.choice == trial.answer, b.choice == trial.answer)
            for trial, own in task.each()
            if trial in other
            for a, b in _by_order(own, other[trial])
            if a.choice and b.choice
        ]
        if same := rate([(trial, a == b) for trial, a, b in both]):
            trials, *marks = zip(*both, strict=True)
            first, second = (Ratio.of(own, 1, [t.cluster for t in trials]) for own in marks)
            expected = first.value * second.value + (1 - first.value) * (1 - second.value)
            yield Agreement(judge, name, same, expected, first.minus(second, paired=True))


def _by_order(ours: list[Verdict], theirs: list[Verdict]) -> Iterator[tuple[Verdict, Verdict]]:
    return zip(ours, theirs, strict=True) if len(ours) == len(theirs) else product(ours, theirs)
