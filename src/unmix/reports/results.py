"""What the steps of a run return, and the tables that they print as."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unmix.core import store
from unmix.core.dictionary import Dictionary, Origin
from unmix.core.display import Result, Table, cell, link
from unmix.core.stats import Estimate, share
from unmix.evals.fidelity import DENSE, Fidelity
from unmix.evals.scores import Evaluation, Scores
from unmix.surveys.survey import Survey
from unmix.training.metrics import CurvePoint
from unmix.training.settings import Settings

_COLUMNS = ["Measure [95%]", "Dictionary", "Random"]


@dataclass(frozen=True, repr=False)
class Training(Result):
    """`tokens` counts those really trained on, without BOS and outliers.

    `coefficient` is the penalty's last weight, fixed or steered. A baseline has no curve.
    """

    origin: Origin
    input: str
    recipe: str
    settings: Settings
    precision: str
    tokens: int
    coefficient: float | None
    heldout: Fidelity
    heldout_baseline: Fidelity
    curve: list[CurvePoint]
    notes: list[str]
    imported: bool = False
    folder: Path = Path()

    @classmethod
    def load(cls, file: Path) -> "Training":
        return replace(store.load_json(file, cls), folder=file.parent.resolve())

    @property
    def dictionary(self) -> Dictionary:
        return Dictionary.load(self.folder)

    @property
    def fvu(self) -> float:
        return self.heldout.fvu.value

    @property
    def l0(self) -> float:
        return self.heldout.l0.value

    @property
    def missed_l0(self) -> bool:
        return self.settings.misses(self.l0) and not self.imported

    def to_dict(self) -> dict[str, Any]:
        found = {"fvu": self.fvu, "l0": self.l0, "missed_l0": self.missed_l0, **super().to_dict()}
        del found["heldout"]["folds"], found["heldout_baseline"]["folds"]
        return found

    def tables(self) -> list[Table]:
        ours, both = self.heldout, (self.heldout, self.heldout_baseline)

        def row(title: str, name: str, spec: str = "", sides: tuple[Any, Any] = both) -> list[str]:
            return [title, *(cell(getattr(side, name), spec) for side in sides)]

        rows = [
            row("Unexplained variance (FVU)", "fvu"),
            row("Active latents (L0)", "l0", ".1f"),
            row("Dead: never fire", "dead", ".1%"),
            row(f"Dense: fire on over {DENSE:.0%}", "dense", ".1%"),
            row("Shrinkage (1 is none)", "shrinkage"),
        ]
        notes = [f"On {ours.tokens:,} held-out tokens; {ours.outliers:,} outliers were left out."]
        losses = both[0].loss, both[1].loss
        if ours.loss:
            rows += [
                row("Spliced cross-entropy", "spliced", ".2f", losses),
                row("Increase in cross-entropy", "increase", "", losses),
                row("Loss recovered", "recovered", ".0%", losses),
                row("KL from the clean model", "kl", "", losses),
            ]
            clean = ours.loss.clean
            notes[0] += f" Clean cross-entropy is {clean:.2f} nats, on {clean.n:,} tokens."
        if ours.outliers:
            rows.append(row("FVU, with outliers", "fvu_all_tokens"))
            if ours.loss:
                rows.append(row("Increase, with outliers", "increase_all_tokens", "", losses))
        if self.coefficient is not None:
            how = "fixed at" if self.settings.coefficient else "steered, and ended at"
            notes.append(f"The penalty's coefficient was {how} {self.coefficient:.3g}.")
        if self.missed_l0:
            notes.append(f"MISSED its L0: {self.l0:.1f} is over 10% from {self.settings.l0}.")
        if ours.fvu.value > 1:
            notes.append("FVU is above 1: this dictionary does worse than predicting the mean.")
        return [Table("Reconstruction", _COLUMNS, rows, notes + self.notes)]


@dataclass(frozen=True)
class Density:
    dead: Estimate
    dense: Estimate

    @classmethod
    def of(cls, survey: Survey) -> "Density":
        kinds = survey.counts == 0, survey.frequency > DENSE
        return cls(*(share(int(kind.sum()), survey.width) for kind in kinds))


@dataclass(frozen=True, repr=False)
class Surveyed(Result):
    """A summary; `survey` has every latent's statistics and examples."""

    tokens: int
    text: str
    density: Density
    density_baseline: Density
    folder: Path

    @classmethod
    def of(cls, ours: Survey, baseline: Survey, folder: Path = Path()) -> "Surveyed":
        return cls(ours.tokens, ours.text, Density.of(ours), Density.of(baseline), folder.resolve())

    @property
    def survey(self) -> Survey:
        return Survey.load(self.folder)

    def tables(self) -> list[Table]:
        both = self.density, self.density_baseline
        rows = [
            ["Dead: never fire", *(f"{side.dead:.1%}" for side in both)],
            [f"Dense: fire on over {DENSE:.0%}", *(f"{side.dense:.1%}" for side in both)],
        ]
        return [Table("Survey", _COLUMNS, rows, [f"On {self.tokens:,} tokens of {self.text}."])]


@dataclass(frozen=True, repr=False)
class Run(Result):
    training: Training
    evaluation: Evaluation
    report: Path

    @property
    def dictionary(self) -> Dictionary:
        return self.training.dictionary

    @property
    def fvu(self) -> float:
        return self.training.fvu

    @property
    def l0(self) -> float:
        return self.training.l0

    @property
    def scores(self) -> Scores:
        return self.evaluation.scores

    @property
    def baseline(self) -> Scores:
        return self.evaluation.baseline

    def to_dict(self) -> dict[str, Any]:
        return {"report": str(self.report), **self.training.to_dict(), **self.evaluation.to_dict()}

    def tables(self) -> list[Table]:
        return [*self.training.tables(), *self.evaluation.tables(), *link(self.report)]
