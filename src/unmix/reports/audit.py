"""What `unmix audit` found: seven answers, and the strongest claim that they support."""

from dataclasses import dataclass, field
from functools import partial

from unmix.core.stats import Estimate
from unmix.reports.sheet import Section, Sheet, intervals

QUESTIONS = {
    "readable": "Is it readable?",
    "beyond_words": "Is that more than memorisation, or the words themselves?",
    "transfers": "Does it transfer?",
    "steers": "Does adding it move behaviour?",
    "needed": "Does removing it hurt more than removing something random?",
    "carries": "Does patching it carry the variable, without the illusion?",
    "matched": "Do dictionary features match it?",
}
NOT_TESTED, ILLUSION = "not tested", "illusion"
CLAIMS = {
    "dormant": "Patching it changes the answer, but through a dormant pathway. Any effect of "
    "adding or removing it is suspect for the same reason: this is no evidence that the model "
    "uses it.",
    "used": "The model uses it here: removing it hurts more than random erasures do, and "
    "patching it moves the answer towards another prompt's. Each has at least a tenth of the "
    "full effect.",
    "suggestive": "The evidence suggests that the model uses it here, but falls short: of removing "
    "and patching, only one shows it.",
    "steers": "Adding it moves behaviour. That does not show that the model itself uses it.",
    "memorised": "It can be read here, but no better than from the words themselves, which a probe "
    "can memorise. Nothing shows that the model computes or uses it.",
    "unused": "It can be read here, but neither removing nor patching it matters to the behaviour "
    "tested. The model may use it elsewhere, or for something else.",
    "readable": "It can be read here. Nothing shows that the model uses it.",
    "nothing": "Nothing here shows that the model represents or uses it.",
}


@dataclass(frozen=True)
class Evidence:
    """`answer` is yes, no, unclear, illusion or not tested; then `text` says what would allow it.

    Of the `figures`, the first `ours` are the concept's and the rest are controls.
    """

    answer: str
    text: str
    figures: dict[str, Estimate] = field(default_factory=dict)
    unit: str = ""
    ours: int = 1
    more: str | None = None
    links: list[str | None] | None = None
    untested: list[str] = field(default_factory=list)  # a part of it, and what would allow that


@dataclass(frozen=True, repr=False, kw_only=True)
class Audit(Sheet):
    model: str
    concept: str
    site: str
    evidence: dict[str, Evidence]

    @property
    def verdict(self) -> str:
        answers = {name: one.answer for name, one in self.evidence.items()}
        causal = [answers["needed"], answers["carries"]]
        if ILLUSION in causal:
            return "dormant"
        if "yes" in causal:
            return "used" if causal == ["yes", "yes"] else "suggestive"
        if answers["steers"] == "yes":
            return "steers"
        if answers["readable"] != "yes":
            return "nothing"
        if answers["beyond_words"] == "no":
            return "memorised"
        return "unused" if causal == ["no", "no"] else "readable"

    @property
    def title(self) -> str:
        return f"Auditing {self.concept} in {self.model}, at {self.site}"

    @property
    def conclusion(self) -> str:
        return CLAIMS[self.verdict]

    def to_dict(self) -> dict:
        return super().to_dict() | {"verdict": self.verdict}

    def sections(self) -> list[Section]:
        found, untested = [], []
        for name, question in QUESTIONS.items():
            one = self.evidence[name]
            if one.answer == NOT_TESTED:
                untested.append([question, one.text])
            untested += [one.untested] * bool(one.untested)
            figure = partial(intervals, one.figures, one.unit, one.ours, None)
            found.append(
                Section(
                    question,
                    one.text,
                    figure if one.figures else None,
                    ["", one.unit],
                    [[row, str(estimate)] for row, estimate in one.figures.items()],
                    one.links,
                    answer=f"{'No' if one.answer == ILLUSION else one.answer.capitalize()}.",
                    more=one.more,
                )
            )
        ending = self.conclusion + " Everything was tested." * (not untested)
        return [
            *found,
            Section(
                "The strongest claim", ending, None, ["Not tested", "What would allow it"], untested
            ),
        ]
