"""What `unmix probe` found, and what that does and does not show."""

from dataclasses import dataclass, field
from pathlib import Path

from unmix.core.display import Result, Table, cell, link
from unmix.core.stats import Estimate
from unmix.probes.control import Control
from unmix.probes.kinds import KINDS
from unmix.probes.probe import Probe

BASELINES = {
    "majority": "Majority class",
    "ngrams": "TF-IDF n-grams",
    "embeddings": "Input embeddings",
    "untrained": "Untrained model",
}


@dataclass(frozen=True)
class Score:
    """One probe. All but `validation` is measured on the test data."""

    kind: str
    site: str
    strength: float
    validation: float
    accuracy: Estimate
    control: Estimate | None
    selectivity: Estimate | None


@dataclass(frozen=True)
class Baseline:
    """`lead` is the probe's accuracy less the baseline's, on the same rows."""

    accuracy: Estimate
    lead: Estimate


@dataclass(frozen=True)
class Transfer:
    """The chosen probe on another file, without the texts that it was fitted or chosen on."""

    name: str
    digest: str
    left_out: int
    accuracy: Estimate
    auroc: Estimate | None
    baselines: dict[str, Baseline]
    in_seen_groups: int = 0


@dataclass(frozen=True)
class Mistake:
    """`item` is the text or word; a word has its sentence `before` and `after` it."""

    before: str
    item: str
    after: str
    label: str
    predicted: str
    probability: float


@dataclass(frozen=True, repr=False)
class Probing(Result):
    """The chosen probe's figures come first. `by_strength` has each kind at its best site."""

    site: str
    kind: str
    strength: float
    accuracy: Estimate
    auroc: Estimate | None
    control: Estimate | None
    selectivity: Estimate | None
    control_task: Control
    baselines: dict[str, Baseline]
    model: str
    data: str
    pooling: str
    sizes: dict[str, int]
    recall: dict[str, Estimate | None]
    latents: list[int]
    by_site: list[Score]
    by_strength: list[Score]
    mistakes: list[Mistake]
    notes: list[str]
    transfer: list[Transfer] = field(default_factory=list)
    conclusion: str = ""
    report: Path | None = None

    @property
    def probe(self) -> Probe:
        assert self.report
        return Probe.load(self.report.parent)

    @property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(score.kind for score in self.by_site))

    @property
    def title(self) -> str:
        kind = KINDS[self.kind]
        setting = f", {kind.regulariser} {self.strength:g}" * bool(kind.regulariser)
        return f"{_capital(kind.title)} probe at {self.site} ({self.pooling} pooling{setting})"

    def tables(self) -> list[Table]:
        ending = [self.conclusion, *self.notes]
        return [
            *self.scores_tables("by site", self.by_site),
            self.main_table(),
            *([self.transfer_table()] if self.transfer else []),
            Table("What this shows", [], [], ending),
            *link(self.report),
        ]

    def main_table(self) -> Table:
        rows = [["Probe", str(self.accuracy), ""]]
        rows += [
            [BASELINES[k], str(b.accuracy), f"{b.lead:+.3f}"] for k, b in self.baselines.items()
        ]
        if self.control and self.selectivity:
            rows.append(["Control task", str(self.control), f"{self.selectivity:+.3f} selectivity"])
        else:
            rows.append(["Control task", "not applicable", "not applicable"])
        sizes = ", ".join(f"{size:,} for {side}" for side, size in self.sizes.items())
        notes = [f"Labels: {sizes}." + f" AUROC {self.auroc}." * bool(self.auroc)]
        notes.append(str(self.control_task))
        if self.latents:
            more = ", …" * (len(self.latents) > 16)
            notes.append(f"Latents read: {', '.join(map(str, self.latents[:16]))}{more}.")
        return Table(self.title, ["", "Test accuracy", "The probe's lead"], rows, notes)

    def scores_tables(self, what: str, scores: list[Score]) -> list[Table]:
        return [self._scores(what, [s for s in scores if s.kind == kind]) for kind in self.kinds]

    def _scores(self, what: str, scores: list[Score]) -> Table:
        kind = KINDS[scores[0].kind]
        columns = {
            "Site": [s.site + " *" * self.chose(s) for s in scores],
            kind.regulariser or "": kind.regulariser and [f"{s.strength:g}" for s in scores],
            "Validation": [f"{s.validation:.3f}" for s in scores],
            "Test": [str(s.accuracy) for s in scores],
            "Control": self.control and [cell(s.control) for s in scores],
            "Selectivity": self.control and [cell(s.selectivity) for s in scores],
        }
        shown = {name: cells for name, cells in columns.items() if cells}
        rows = list(zip(*shown.values(), strict=True))
        notes = ["* Chosen on the validation data."] * any(map(self.chose, scores))
        return Table(f"{_capital(kind.title)} probes {what}", list(shown), rows, notes)

    def chose(self, score: Score) -> bool:
        return (score.kind, score.site, score.strength) == (self.kind, self.site, self.strength)

    def transfer_table(self) -> Table:
        names = [name for name in BASELINES if name in self.transfer[0].baselines]
        rows = [
            [
                t.name,
                f"{t.accuracy:.2f}",
                cell(t.auroc, ".2f"),
                *(f"{t.baselines[name].accuracy:.2f}" for name in names),
            ]
            for t in self.transfer
        ]
        notes = [
            f"{t.name}: left out {t.left_out:,} text(s) that the probe was fitted or chosen on."
            for t in self.transfer
            if t.left_out
        ]
        notes += [
            f"{t.name}: {t.in_seen_groups:,} text(s) are new, but from groups that it has seen."
            for t in self.transfer
            if t.in_seen_groups
        ]
        columns = ["File", "Accuracy", "AUROC", *(BASELINES[name] for name in names)]
        return Table("On other files", columns, rows, notes)

    def recall_table(self) -> Table:
        rows = [[name, f"{r.n if r else 0:,}", cell(r)] for name, r in self.recall.items()]
        return Table("By class", ["Class", "Test labels", "Share found"], rows)

    def concluded(self) -> str:
        """In plain words. "Clearly" means that the 95% interval of a difference excludes zero."""
        leads = {name: baseline.lead for name, baseline in self.baselines.items()}
        probe = f"the {KINDS[self.kind].title} probe"
        if leads["majority"].low <= 0:
            ranks = self.auroc and self.auroc.low > 0.5
            return (
                f"{_capital(probe)} is not clearly more accurate than always guessing the majority "
                f"class{', though it ranks the texts better than chance' if ranks else ''}. "
                "That does not show that the label is absent: more data, another pooling or "
                "another kind of probe may read it."
            )
        said = [f"{_capital(probe)} can read the label from {self.site}"]
        rivals = {"ngrams": "n-grams", "embeddings": "the input embeddings"}
        if level := [title for name, title in rivals.items() if leads[name].low <= 0]:
            said[0] += (
                f", but not clearly better than it can be read from {' or '.join(level)}, "
                "so it may be in the wording alone."
            )
        else:
            said[0] += ", and clearly better than it can be read from n-grams or input embeddings."
        if "untrained" in leads:
            better = "clearly worse" if leads["untrained"].low > 0 else "not clearly worse"
            said.append(f"An untrained model is {better}.")
        if not (self.control and self.selectivity):
            said.append("Memorisation was not tested with a control task.")
        elif self.selectivity.low <= 0:
            said.append(
                f"The same probe can memorise random labels for {self.control_task.key} about as "
                "well or better, so it is not selective."
            )
        elif self.control.value >= 0.95 * self.control_task.ceiling:
            said.append(
                "The same probe memorises nearly every random label that it can, so only its "
                f"{100 * self.selectivity.value:.0f} points above that say more."
            )
        else:
            said.append(
                f"The same probe scores {100 * self.selectivity.value:.0f} points less on random "
                f"labels for {self.control_task.key}."
            )
        if failed := [t.name for t in self.transfer if t.baselines["majority"].lead.low <= 0]:
            said.append(f"It does not clearly beat the majority class on {', '.join(failed)}.")
        elif self.transfer:
            said.append("It also beats the majority class on every other file.")
        else:
            said.append("Other templates and sources were not tested.")
        return " ".join([*said, "None of this shows that the model uses what the probe reads."])


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
