"""What `unmix monitor` found."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unmix.core.display import Result, Table, cell, link
from unmix.core.stats import Estimate, Ratio, auroc
from unmix.inputs.labelled import plain
from unmix.probes.monitor import Calibration, Monitor, Scored


@dataclass(frozen=True)
class Check:
    """A monitor on texts that neither the probe nor the threshold has seen.

    `counts` are the negatives' and positives' scores, in bins between `edges`.
    """

    name: str
    digest: str
    left_out: int
    false_positives: Estimate | None
    recall: Estimate | None
    auroc: Estimate | None
    edges: list[float]
    counts: list[list[int]]

    @classmethod
    def of(
        cls,
        source: tuple[str, str, int],
        scores: np.ndarray,
        positive: np.ndarray,
        clusters: np.ndarray,
        threshold: float,
    ) -> "Check":
        sides, edges = (~positive, positive), np.histogram_bin_edges(scores.astype(float), 40)
        rate, recall = (
            Ratio.of(scores[side] > threshold, 1, clusters[side]).accuracy() if side.any() else None
            for side in sides
        )
        counts = [np.histogram(scores[side], edges)[0].tolist() for side in sides]
        area = auroc(scores, positive, clusters)
        return cls(*source, rate, recall, area, edges.tolist(), counts)


@dataclass(frozen=True, repr=False)
class Monitoring(Result):
    """The first figures are on text like the calibration's; `shifted` has those on other files."""

    calibration: Calibration
    heldout: Check
    shifted: list[Check]
    notes: list[str]
    report: Path | None = None

    @property
    def monitor(self) -> Monitor:
        assert self.report
        return Monitor.load(self.report.parent)

    @property
    def checks(self) -> list[Check]:
        return [self.heldout, *self.shifted]

    def table(self) -> Table:
        rate = self.calibration.rate
        rows = [
            [c.name, cell(c.false_positives), cell(c.recall), cell(c.auroc)] for c in self.checks
        ]
        rows.append(["Flagging at random", f"{rate:.3f}", f"{rate:.3f}", "0.500"])
        notes = [str(self.calibration)]
        if over := [
            c.name for c in self.checks if c.false_positives and c.false_positives.low > rate
        ]:
            notes.append(f"The rate is clearly exceeded on {', '.join(over)}.")
        notes += [
            f"{c.name}: left out {c.left_out:,} text(s) that were used already, or whose group was."
            for c in self.checks
            if c.left_out
        ]
        columns = ["Text", "False-positive rate", "Recall", "AUROC"]
        return Table("Monitor", columns, rows, [*notes, *self.notes])

    def tables(self) -> list[Table]:
        return [self.table(), *link(self.report)]


@dataclass(frozen=True, repr=False)
class Scan(Result):
    """`file` has a line for each text. `highest` are the flagged texts with the highest scores."""

    file: Path
    texts: int
    flagged: int
    unscored: int
    cut: int
    share: Estimate | None
    calibration: Calibration
    highest: list[Scored]

    def tables(self) -> list[Table]:
        rows = [
            [f"{one.score:.2f}", " ".join(plain(one.text).split())[:200]] for one in self.highest
        ]
        notes = [f"Share flagged: {cell(self.share)}. {self.calibration}"]
        if self.unscored or self.cut:
            notes.append(f"{self.unscored:,} could not be scored and {self.cut:,} were cut short.")
        title = f"Flagged {self.flagged:,} of {self.texts:,} texts"
        return [Table(title, ["Score", "Text"], rows, [*notes, f"Every row is in {self.file}"])]
