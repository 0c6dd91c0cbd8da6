"""What an intervention did, with its interval and beside random ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from unmix.core.errors import UnmixError
from unmix.core.stats import Estimate, Ratio
from unmix.steering.trials import null_ceiling

SOLVED = 0.8  # below this share of right answers, a task gets a caution


class Unable(UnmixError):
    """The model does not do the task, so there is no behaviour to explain."""


@dataclass(frozen=True)
class Outcome:
    """`effect` is how far the logit difference moves, as a share of the way to the source's.

    `accuracy` is the share of pairs on which the source's answer has the higher logit.
    """

    difference: Estimate
    accuracy: Estimate
    effect: Estimate


@dataclass(frozen=True)
class Unpatched:
    """Logit differences, for the base's answer over the source's, on each prompt of each pair.

    For a counterfactual answer, `source` is the base's difference reversed.
    """

    base: np.ndarray
    source: np.ndarray
    clusters: np.ndarray

    def check(self) -> list[str]:
        """Refuses a task on which the prompts make no difference. Returns cautions."""
        if (gap := Ratio.of(self.base - self.source, 1, self.clusters).estimate()).low <= 0:
            raise Unable(
                f"The model does not do this task: a base prompt favours its answer by {gap:+.2f} "
                "more than its source does.\nPatching would measure noise. Check the answers, or "
                "see --counterfactual."
            )
        notes, right = [], [np.mean(self.base > 0), np.mean(self.source < 0)]
        if min(right) < SOLVED:
            notes.append(
                f"Unpatched, the model gets only {right[0]:.0%} of the base prompts and "
                f"{right[1]:.0%} of the sources right. Effects are shares of a weak preference."
            )
        if (count := len(set(self.clusters))) < 5:
            notes.append(f"With only {count} pair(s), the intervals mean little or nothing.")
        return notes

    def moved(self, patched: np.ndarray) -> Ratio:
        """Over the pairs that have a value."""
        kept = ~np.isnan(patched)
        parts = self.base - patched, self.base - self.source, self.clusters
        return Ratio.of(*(part[kept] for part in parts))

    def outcome(self, patched: np.ndarray) -> Outcome:
        """Of one patch [pair], or the mean of several [patch, pair]."""
        patched = np.atleast_2d(patched)
        return Outcome(
            Ratio.of(patched.mean(0), 1, self.clusters).estimate(),
            Ratio.of((patched < 0).mean(0), 1, self.clusters).accuracy(),
            self.moved(patched.mean(0)).estimate(),
        )


@dataclass(frozen=True)
class Contest:
    """An effect, the mean of random ones, and what one in twenty of those would exceed."""

    effect: Estimate
    null: Estimate
    ceiling: float

    @classmethod
    def of(cls, ours: Ratio, nulls: Sequence[Ratio]) -> "Contest":
        mean = replace(ours, top=np.mean([null.top for null in nulls], 0))
        ceiling = null_ceiling([np.array([null.value]) for null in nulls], sampled=False)
        return cls(ours.estimate(), mean.estimate(), ceiling)

    def answer(self, least: float) -> str:
        """Whether the effect exceeds the null's ceiling by at least `least`."""
        bar = max(self.ceiling, 0) + least
        return "yes" if self.effect.low > bar else "no" if self.effect.high < bar else "unclear"
