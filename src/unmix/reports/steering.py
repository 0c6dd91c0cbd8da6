"""What `unmix steer` found, and what `generate` and `export` made."""

from dataclasses import dataclass
from pathlib import Path

from unmix.core.display import Result, Table, cell, link
from unmix.core.edits import Edit
from unmix.core.stats import Estimate
from unmix.steering.cost import Fluency

CONDITIONS = {
    "unedited": "No edit",
    "steered": "Steering",
    "null": "Null directions",
    "prompted": "Prompt",
    "both": "Prompt and steering",
}


@dataclass(frozen=True)
class Setting:
    """One point of the sweep, on the validation prompts. Fluency is checked from the best down."""

    site: str
    strength: float
    cost: float
    effect: Estimate | None
    fluency: Fluency | None
    verdict: str


@dataclass(frozen=True)
class Condition:
    """On the test prompts and texts. `lead` is the effect of steering less this one's."""

    effect: Estimate
    lead: Estimate | None
    cost: Estimate | None
    kl: Estimate | None
    fluency: Fluency | None
    unscored: int


@dataclass(frozen=True, repr=False)
class Steering(Result):
    """`nulls` has the cost and effect of each null direction; `samples`, a text by condition."""

    site: str
    strength: float
    conditions: dict[str, Condition]
    model: str
    source: str
    measure: str
    positions: str
    budget: float
    prompt: str
    null: str
    nulls: list[tuple[float, float]]
    null_ceiling: float
    unedited: Estimate
    sweep: list[Setting]
    samples: list[dict[str, str]]
    notes: list[str]
    conclusion: str = ""
    report: Path | None = None

    @property
    def edit(self) -> Edit:
        assert self.report
        return Edit.load(self.report.parent)

    @property
    def beats_null(self) -> bool:
        lead, effect = self.conditions["null"].lead, self.conditions["steered"].effect
        return bool(lead and lead.low > 0 and effect.value > self.null_ceiling)

    @property
    def title(self) -> str:
        where = {"all": "every position", "reply": "the reply", "prompt": "the prompt"}
        return f"Strength {self.strength:.3g} at {self.site}, on {where[self.positions]}"

    def tables(self) -> list[Table]:
        ending = [self.conclusion, *self.notes]
        rows = [
            ["…" * (len(s["prompt"]) > 120) + s["prompt"][-120:], s["unedited"], s["steered"]]
            for s in self.samples[:3]
        ]
        return [
            self.sweep_table(),
            self.main_table(),
            self.fluency_table(),
            Table("Samples", ["Prompt", "No edit", "Steering"], rows),
            Table("What this shows", [], [], ending),
            *link(self.report),
        ]

    def main_table(self) -> Table:
        rows = [
            [CONDITIONS[name], f"{c.effect:.2f}", _blank(c.lead, "+.2f"), _blank(c.cost, ".2f")]
            for name, c in self.conditions.items()
        ]
        notes = [
            f"Effect: {self.measure}; n = {self.conditions['steered'].effect.n:,}.",
            f"Cost: the rise in loss on neutral text, in nats a token. Budget: {self.budget:g}.",
            f"The null is {len(self.nulls)} {self.null} directions, each at the cost of steering, "
            f"which share {self.conditions['null'].effect.n:,} samples or answers.",
            f"The prompt: {self.prompt[:300]!r}",
        ]
        if unscored := sum(c.unscored for c in self.conditions.values()):
            notes.append(f"{unscored:,} sample(s) got no score, and are left out.")
        return Table(
            self.title, ["On test prompts", "Effect", "Steering's lead", "Cost"], rows, notes
        )

    def fluency_table(self) -> Table:
        rows = [
            [
                CONDITIONS[name],
                cell(c.fluency.perplexity, ".1f"),
                cell(c.fluency.repetition, ".2f"),
                f"{c.fluency.length:.0f}",
                _blank(c.kl, ".2f"),
            ]
            for name, c in self.conditions.items()
            if c.fluency
        ]
        columns = ["", "Perplexity, unedited model", "Repetition", "Tokens", "KL on neutral text"]
        return Table("Fluency", columns, rows)

    def sweep_table(self) -> Table:
        rows = [["No edit", "", "", f"{self.unedited:.2f}", ""]]
        rows += [
            [s.site, f"{s.strength:.3g}", f"{s.cost:.3f}", cell(s.effect, ".2f"), s.verdict]
            for s in self.sweep
        ]
        return Table("On validation prompts", ["Where", "Strength", "Cost", "Effect", ""], rows)

    def concluded(self) -> str:
        """In plain words. "Clearly" means that the 95% interval of a difference excludes zero."""
        found = self.conditions
        leads = {name: c.lead for name, c in found.items() if c.lead}
        before, after = (found[name].effect.value for name in ("unedited", "steered"))
        said = f"Steering takes the effect from {before:.2f} to {after:.2f}"
        said += f", at a cost of {cost.value:.2f} nats." if (cost := found["steered"].cost) else "."
        if leads["unedited"].low <= 0:
            said += " That is no clear gain."
        elif not self.beats_null:
            said += f" That is not clearly more than {self.null} directions do at the same cost: "
            if after > self.null_ceiling:
                said += f"its lead is {leads['null']:+.2f}. More --samples would tell."
            else:
                said += f"one in twenty may reach {self.null_ceiling:.2f}."
        else:
            said += f" That is clearly more than {self.null} directions do at the same cost."
        lead = leads["prompted"]
        how = "worse" if lead.low > 0 else "better" if lead.high < 0 else "about as well"
        return (
            f"{said} The prompt does {how}, at {found['prompted'].effect.value:.2f}, and the two "
            f"together give {found['both'].effect.value:.2f}."
        )


@dataclass(frozen=True)
class Sample:
    prompt: str
    unedited: str
    edited: str


@dataclass(frozen=True, repr=False)
class Generated(Result):
    samples: list[Sample]

    def tables(self) -> list[Table]:
        rows = [[sample.prompt, sample.unedited, sample.edited] for sample in self.samples]
        return [Table("Samples, drawn with the same luck", ["Prompt", "No edit", "Edited"], rows)]


@dataclass(frozen=True, repr=False)
class Exported(Result):
    path: Path
    format: str
    notes: list[str]

    def tables(self) -> list[Table]:
        return [Table(f"Wrote {self.path}", [], [], self.notes)]


def _blank(value: Estimate | None, spec: str) -> str:
    return format(value, spec) if value else ""
