"""How well each dictionary of `unmix toy recovery` found the planted features."""

from dataclasses import dataclass

from matplotlib.figure import Figure

from unmix.geometry.recovery import Recovered
from unmix.reports.figures import INK, OURS, RANDOM
from unmix.reports.sheet import Section, Sheet


@dataclass(frozen=True, repr=False, kw_only=True)
class Recovery(Sheet):
    """`recipes` are trained at one L0; `others` are baselines, and TopK at too high an L0."""

    planted: str
    true_l0: float
    recipes: list[Recovered]
    others: list[Recovered]

    @property
    def title(self) -> str:
        return f"Recovering {self.planted}"

    @property
    def conclusion(self) -> str:
        best = max(self.recipes, key=lambda one: one.cosine.value)
        said = (
            f"{best.name} with {best.width:,} latents recovers most, at a matched cosine of "
            f"{best.cosine}."
        )
        flattered = [
            one
            for one in self.recipes + self.others
            if one.fvu.high < best.fvu.low and one.cosine.high < best.cosine.low
        ]
        if not flattered:
            return f"{said} Nothing here reconstructs better with clearly worse features."
        worst = min(flattered, key=lambda one: one.cosine.value)
        return (
            f"{said} Good reconstruction can hide wrong features: {worst.name} has a lower FVU, "
            f"{worst.fvu.value:.3f} against {best.fvu.value:.3f}, at a cosine of "
            f"{worst.cosine.value:.3f}."
        )

    def sections(self) -> list[Section]:
        rows = [
            [
                r.name,
                f"{r.width:,}",
                str(r.cosine),
                f"{r.precision:.2f}",
                f"{r.recall:.2f}",
                str(r.fvu),
                f"{r.l0:.1f}",
                f"{r.seconds:.0f}",
            ]
            for r in self.recipes + self.others
        ]
        columns = ["", "Latents", "Matched cosine", "Precision", "Recall", "FVU", "L0", "Seconds"]
        text = (
            f"On average {self.true_l0:.1f} features are active. Intervals are over features, or "
            "for FVU samples, and not over seeds."
        )
        return [Section("Recovery beside reconstruction", text, self._figure, columns, rows)]

    def _figure(self) -> Figure:
        every = self.recipes + self.others
        figure = Figure((8, 0.8 + 0.2 * len(every)))
        measures = {
            "cosine": "Matched cosine",
            "precision": "Precision",
            "recall": "Recall",
            "fvu": "FVU: lower is better",
        }
        for axes, (key, title) in zip(
            figure.subplots(1, 4, sharey=True), measures.items(), strict=True
        ):
            colours = [OURS] * len(self.recipes) + [RANDOM] * len(self.others)
            found = [getattr(one, key) for one in every]
            axes.barh(range(len(every)), [e.value for e in found], 0.7, color=colours)
            axes.hlines(
                range(len(every)), [e.low for e in found], [e.high for e in found], INK, linewidth=1
            )
            axes.set(title=title, xlim=(0, 1), ylim=(len(every) - 0.5, -0.5))
            axes.tick_params(axis="y", length=0)
        figure.axes[0].set_yticks(
            range(len(every)), [f"{r.name}, {r.width:,}" for r in every], parse_math=False
        )
        return figure
