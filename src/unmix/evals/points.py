"""The dictionaries of a comparison, and what was measured on each."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from unmix.core.stats import Estimate, Ratio
from unmix.evals.fidelity import Fidelity
from unmix.evals.scores import SCORES, Evaluation

Role = Literal["recipe", "sanity", "snapshot", "baseline"]

UNTRAINED = "untrained"  # the baseline of TopK on a model with random weights
MEASURES = {"fvu": "FVU"} | {key: title for key, (_, title) in SCORES.items()}


@dataclass(frozen=True)
class Point:
    """`n` is the width of what is reconstructed. It has a target `l0` or a fixed `coefficient`."""

    name: str
    role: Role
    recipe: str
    site: str
    n: int
    width: int
    tokens: int
    l0: int | None
    coefficient: float | None
    seed: int

    @property
    def setting(self) -> str:
        """Recipes are compared only within one setting."""
        return f"{self.site}, {self.width:,} latents, {self.tokens:,} tokens"

    @property
    def folder(self) -> str:
        """From the comparison's folder. The untrained model shares nothing with the others."""
        return self.name if self.recipe == UNTRAINED else f"dictionaries/{self.name}"


@dataclass(frozen=True)
class Design:
    model: str
    input: str
    seed: int
    points: list[Point]
    failures: dict[str, str]  # by name


@dataclass(frozen=True, eq=False)
class Measured:
    """`dense` counts the latents that fire on over a tenth of the held-out tokens."""

    point: Point
    heldout: Fidelity
    heldout_baseline: Fidelity
    missed_l0: bool
    coefficient: float | None
    evaluation: Evaluation | None

    @property
    def dense(self) -> int:
        return round(self.heldout.dense.value * self.heldout.dense.n)

    @property
    def loss(self) -> Estimate | None:
        """The evaluation loss, squared error + λ Σ f‖d‖, where λ was fixed."""
        if self.point.coefficient is None:
            return None
        fvu, l1 = self.heldout.fvu, self.heldout.l1
        value, low, high = (
            self.point.n * getattr(fvu, end) + self.point.coefficient * getattr(l1, end)
            for end in ("value", "low", "high")
        )
        return Estimate(value, low, high, fvu.n)

    def estimate(self, measure: str) -> Estimate | None:
        if measure == "fvu":
            return self.heldout.fvu
        return self.evaluation.scores[measure] if self.evaluation else None

    def ratio(self, measure: str) -> Ratio | None:
        if measure == "fvu":
            error, variance = np.transpose(self.heldout.folds)
            return Ratio.of(error, variance, range(len(error)))
        return self.evaluation.ratio(measure) if self.evaluation else None


class Draws:
    """One measure's value and bootstrap draws on each dictionary that has it.

    Dictionaries share held-out documents and concepts, so those are resampled together. Sort
    questions are about each one's own latents.
    """

    def __init__(self, measured: Sequence[Measured], measure: str) -> None:
        ratios = {one: ratio for one in measured if (ratio := one.ratio(measure))}
        labels = {one: np.unique(ratio.clusters) for one, ratio in ratios.items()}
        self.clusters = {one: len(own) for one, own in labels.items()}
        if paired := ratios and not measure.startswith("sort"):
            labels = dict.fromkeys(labels, np.unique(np.concatenate(list(labels.values()))))
        self.values = {one: ratio.value for one, ratio in ratios.items()}
        self.draws = {
            one: np.nan_to_num(ratio.resample(labels[one], 0 if paired else i), nan=ratio.value)
            for i, (one, ratio) in enumerate(ratios.items())
        }

    def seed_spread(self, setting: str) -> tuple[float, int]:
        """The pooled standard deviation of runs that differ only in seed, and its freedom."""
        cells = defaultdict(list)
        for one, value in self.values.items():
            if one.point.role == "recipe" and one.point.setting == setting and not one.missed_l0:
                cells[one.point.recipe, one.point.l0].append(value)
        freedom = sum(len(values) - 1 for values in cells.values())
        squares = sum(len(values) * np.var(values) for values in cells.values())
        return float(np.sqrt(squares / max(freedom, 1))), freedom
