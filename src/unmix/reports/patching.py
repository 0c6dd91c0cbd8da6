"""What `unmix patch` and `unmix attribute` found."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from unmix.causal.scores import Outcome
from unmix.causal.subspace import LEAST, NULLS, Subspace
from unmix.core.direction import Direction
from unmix.core.display import cell
from unmix.core.stats import Estimate
from unmix.reports.figures import OURS, RANDOM, SECOND
from unmix.reports.sheet import Section, Sheet, heat, intervals, key

EFFECT = "Share of the way from the base's answer to the other"
VERDICTS = {
    "illusion": "That is an illusion: the part that the MLP's output can see does under half as "
    "much, so the patch reads the variable in one place and writes it into a dormant pathway.",
    "no illusion": "That is no illusion: the part that the MLP's output can see does most of it.",
    "unclear": "Whether that is an illusion is unclear: more pairs would tell.",
    "no clear effect": "There is no clear effect for the illusion test to explain.",
    "not tested": "The illusion test is only for subspaces inside an MLP: not tested.",
}


@dataclass(frozen=True)
class Map:
    """Effects [layer][column]; None where no pair's tokens line up."""

    kind: str
    columns: list[str]
    effects: list[list[Estimate | None]]

    def strongest(self, count: int) -> list[tuple[str, Estimate]]:
        cells = [
            (f"{self.kind}.{layer}, {'head' if self.kind == 'heads' else 'at'} {column}", effect)
            for layer, row in enumerate(self.effects)
            for column, effect in zip(self.columns, row, strict=True)
            if effect
        ]
        return sorted(cells, key=lambda one: -abs(one[1].value))[:count]

    def figure(self) -> Figure:
        values = np.array([[e.value if e else np.nan for e in row] for row in self.effects])
        axes = (figure := Figure((8, 1.7 + 0.15 * len(values)))).subplots()
        key(figure, heat(axes, values, np.nanmax(np.abs(values)) or 1), label="Effect")
        turn: dict[str, Any] = (
            {}
            if self.kind == "heads"
            else {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}
        )
        size = min(9, 330 / len(self.columns))
        axes.set_xticks(
            range(len(self.columns)), self.columns, parse_math=False, fontsize=size, **turn
        )
        axes.set_yticks(range(0, len(values), 1 + len(values) // 33))
        axes.set(
            ylabel="Block",
            xlabel="Head"
            if self.kind == "heads"
            else "Position from the end, and the first pair's token",
        )
        return figure


def outcomes(found: Subspace) -> dict[str, Outcome]:
    rows = {"The subspace": found.own}
    if illusion := found.illusion:
        rows[f"Its rowspace part (norm {illusion.norm:.2f})"] = illusion.rowspace
        if illusion.nullspace:
            rows[f"Its nullspace part (norm {max(0, 1 - illusion.norm**2) ** 0.5:.2f})"] = (
                illusion.nullspace
            )
    return rows | {f"{NULLS} random subspaces": found.random, f"All of {found.site}": found.whole}


def carried(found: Subspace) -> str:
    return (
        f"Patching it moves the logit difference {found.own.effect:.0%} of the way to the other "
        f"answer, against {found.random.effect.value:.0%} for random subspaces and "
        f"{found.whole.effect.value:.0%} for the whole site. {VERDICTS[found.verdict]}"
    )


@dataclass(frozen=True, repr=False, kw_only=True)
class Patching(Sheet):
    """`base` and `source` are the unpatched prompts' logit differences, for the base's answer.

    There is no `source` if its answer is counterfactual.
    """

    model: str
    task: str
    example: list[str]
    base: Outcome
    source: Outcome | None
    maps: list[Map]
    subspace: Subspace | None

    @property
    def direction(self) -> Direction:
        """The subspace that DAS learned."""
        assert self.report
        return Direction.load(self.report.parent)

    @property
    def title(self) -> str:
        return f"Patching {self.model} on {self.task}"

    @property
    def conclusion(self) -> str:
        if found := self.subspace:
            how = {"yes": "moves", "no": "hardly moves", "unclear": "may move"}
            return (
                f"A patch of the subspace at {found.site} {how[found.contest.answer(LEAST)]} the "
                "answer. " + carried(found)
            )
        best = "; ".join(f"{name}, {e:.2f}" for one in self.maps for name, e in one.strongest(1))
        return (
            "An effect is 0 if a patch changes nothing, and 1 if it turns the answer right round. "
            f"The strongest: {best}."
        )

    def sections(self) -> list[Section]:
        base, source, first, second = self.example
        columns = ["", "Logit difference", "Other answer wins", "Effect"]

        def row(name: str, one: Outcome) -> list[str]:
            return [name, str(one.difference), str(one.accuracy), str(one.effect)]

        text = (
            f"{self.base.difference.n:,} pairs, such as {base[-200:]!r} → {first!r}, patched from "
            f"{source[-200:]!r} → {second!r}."
        )
        sides = {"Base prompts": self.base, "Source prompts": self.source}
        rows = [row(name, one)[:3] for name, one in sides.items() if one]
        found = [Section("Unpatched", text, columns=columns[:3], rows=rows)]
        for one in self.maps:
            what = (
                "Each head, at every position"
                if one.kind == "heads"
                else f"{one.kind}, by layer and position"
            )
            rows = [[name, str(effect), f"{effect.n:,}"] for name, effect in one.strongest(8)]
            found.append(Section(what, "", one.figure, ["Strongest", "Effect", "Pairs"], rows))
        if sub := self.subspace:
            named = outcomes(sub)
            found.append(
                Section(
                    f"A subspace of rank {sub.rank} at {sub.site}, position {sub.position}",
                    f"From {sub.origin}. Illusion test: {sub.verdict}.",
                    partial(intervals, {name: one.effect for name, one in named.items()}, EFFECT),
                    columns,
                    [row(name, one) for name, one in ({"No patch": sub.none} | named).items()],
                )
            )
        return found


@dataclass(frozen=True)
class Cause:
    """How much of the logit difference a latent gives: by the gradient, and when it is ablated."""

    latent: int | None  # None for the error
    estimated: Estimate
    ablated: Estimate
    token: str | None = None
    fires_on: list[str] | None = None
    link: str | None = None

    @property
    def name(self) -> str:
        return "Error" if self.latent is None else str(self.latent)


@dataclass(frozen=True, repr=False, kw_only=True)
class Attributed(Sheet):
    """`together` ablates all the `causes`; `random`, as many other latents that fire."""

    model: str
    site: str
    output: str
    difference: Estimate
    causes: list[Cause]
    error: Cause
    together: Estimate
    random: Estimate | None
    largest_random: float | None

    @property
    def title(self) -> str:
        return f"The features behind {self.output}"

    @property
    def confirmed(self) -> list[Cause]:
        """Those whose ablation has the estimated sign, clearly, and outdoes every random one."""
        return [
            c
            for c in self.causes
            if min(c.ablated.low * c.estimated.value, c.ablated.high * c.estimated.value) > 0
            and abs(c.ablated.value) > (self.largest_random or 0)
        ]

    @property
    def conclusion(self) -> str:
        first = max(self.causes, key=lambda cause: abs(cause.ablated.value))
        return (
            f"The logit difference is {self.difference.value:.2f}. Ablation confirms "
            f"{len(self.confirmed)} of the {len(self.causes)} latents that the gradient ranks "
            f"first; latent {first.latent} matters most, at {first.ablated.value:+.2f}. What the "
            f"dictionary fails to reconstruct gives {self.error.ablated.value:+.2f}."
        )

    def sections(self) -> list[Section]:
        def shown(estimate: Estimate | None) -> str:
            return cell(estimate and (estimate if estimate.n > 1 else estimate.value), "+.3f")

        rows = [
            [
                c.name,
                shown(c.estimated),
                shown(c.ablated),
                "confirmed" * (c in self.confirmed),
                repr(c.token) if c.token else "",
                " ".join(map(repr, c.fires_on or ())),
            ]
            for c in (*self.causes, self.error)
        ]
        columns = ["Latent", "Estimated", "Ablated", "", "Most at", "Usually fires on"]
        count = len(self.causes)
        totals = [
            ["The logit difference", shown(self.difference)],
            [f"These {count} latents together", shown(self.together)],
            ["As many others that fire, together", shown(self.random)],
            ["The largest of those alone, in size", cell(self.largest_random, ".3f")],
        ]
        text = (
            "What each gives to the logit difference: as gradient times activation, and as the "
            "fall when it is set to zero."
        )
        links = [c.link for c in (*self.causes, self.error)]
        return [
            Section(
                f"Latents of {self.model} at {self.site}", text, self._figure, columns, rows, links
            ),
            Section("Beside random latents", columns=["", "Fall when ablated"], rows=totals),
        ]

    def _figure(self) -> Figure:
        causes = [*self.causes[:40], self.error]
        axes = (figure := Figure((8, 0.9 + 0.22 * len(causes)))).subplots()
        for name, colour, shift in (("estimated", SECOND, -0.16), ("ablated", OURS, 0.16)):
            value, low, high = np.array([[*vars(getattr(c, name)).values()][:3] for c in causes]).T
            axes.plot(
                value,
                np.arange(len(causes)) + shift,
                "o",
                color=colour,
                markersize=4,
                label=name.capitalize(),
            )
            axes.hlines(np.arange(len(causes)) + shift, low, high, color=colour, linewidth=1.2)
        if size := self.largest_random:
            axes.axvspan(-size, size, color=RANDOM, alpha=0.25, linewidth=0, label="Random latents")
        axes.axvline(0, color=RANDOM, linewidth=0.8)
        axes.set_yticks(range(len(causes)), [cause.name for cause in causes])
        axes.set(ylim=(len(causes) - 0.5, -0.5), xlabel="Part of the logit difference")
        figure.legend(loc="outside right upper")
        return figure
