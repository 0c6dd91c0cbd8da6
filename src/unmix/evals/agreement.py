"""How two judges' answers to the same questions relate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from unmix.core.stats import Estimate, Ratio
from unmix.evals.task import Task, rate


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
    """On the trials that both answered. Where orders were swapped, each order counts half."""
    for name, task in ours.items():
        other = {trial: right / n for trial, right, n in theirs[name].marks()}
        both = [(t, right / n, other[t]) for t, right, n in task.marks() if t in other]
        if same := rate([(trial, _agree(a, b)) for trial, a, b in both]):
            trials, *marks = zip(*both, strict=True)
            first, second = (Ratio.of(own, 1, [t.cluster for t in trials]) for own in marks)
            expected = _agree(first.value, second.value)
            yield Agreement(judge, name, same, expected, first.minus(second, paired=True))


def _agree(first: float, second: float) -> float:
    return first * second + (1 - first) * (1 - second)
