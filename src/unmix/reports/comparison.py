"""What `compare` returns, and the tables that it prints and saves."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unmix.core import store
from unmix.core.display import Result, Table, cell, link
from unmix.core.stats import Estimate
from unmix.evals.dense import DenseLatents, dense_latents
from unmix.evals.differences import NEEDS_SEEDS, Difference, differences
from unmix.evals.fidelity import DENSE
from unmix.evals.points import MEASURES, UNTRAINED, Design, Draws, Measured
from unmix.evals.sanity import CHECKS, Check, checks
from unmix.evals.scores import SCORES, Evaluation

HEADLINE = {"fvu": "FVU", "sort_random": "Sort", "contrastive_weighted": "Contrastive, weighted"}
BASELINES = {"random": "random", "pca": "PCA", "neurons": "neurons", UNTRAINED: "untrained model"}


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    design: Design
    measured: list[Measured]
    differences: list[Difference]
    sanity: list[Check]
    dense: list[DenseLatents]
    report: Path

    @classmethod
    def of(cls, design: Design, measured: list[Measured], report: Path) -> "Comparison":
        draws = {measure: Draws(measured, measure) for measure in MEASURES}
        return cls(
            design,
            measured,
            [found for measure, own in draws.items() for found in differences(own, measure)],
            [found for score in SCORES for found in checks(measured, draws[score], score)],
            list(dense_latents(measured)),
            report,
        )

    @property
    def evaluation(self) -> Evaluation | None:
        """Any one, for what they share: the judge and the pairs."""
        return next((one.evaluation for one in self.measured if one.evaluation), None)

    @property
    def settings(self) -> list[str]:
        return list({one.point.setting: 0 for one in self.having("recipe")})

    def having(self, *roles: str, setting: str | None = None) -> list[Measured]:
        found = (one for one in self.measured if one.point.role in roles)
        return [one for one in found if setting in (None, one.point.setting)]

    def warnings(self) -> list[str]:
        found = [f"{name}: {why}" for name, why in self.design.failures.items()]
        found += [
            f"{one.point.name} MISSED its L0 ({one.heldout.l0.value:.1f}, not {one.point.l0}), "
            "and takes no part in the differences."
            for one in self.having("recipe")
            if one.missed_l0
        ]
        if NEEDS_SEEDS in [d.verdict for d in self.differences] + [c.verdict for c in self.sanity]:
            found.append("One seed cannot show the spread between seeds. Pass --seeds 2 or more.")
        if unanswered := sum(one.evaluation.unanswered for one in self.measured if one.evaluation):
            found.append(f"The judge left {unanswered:,} questions unanswered and unscored.")
        return found

    def points_table(self, title: str, measured: Sequence[Measured]) -> Table:
        """Each score is followed by its random dictionary's."""
        rows = []
        for one in measured:
            point, scored = one.point, one.evaluation
            label = {
                "recipe": f"{point.recipe}, seed {point.seed}",
                "baseline": BASELINES.get(point.recipe, "")
                + f" at {point.site}" * (point.site != self.measured[0].point.site),
            }.get(point.role, f"{point.width:,} latents, {point.tokens:,} tokens")
            rows.append(
                [
                    label,
                    f"{one.heldout.l0.value:.1f}" + " MISSED" * one.missed_l0,
                    f"{one.heldout.fvu} ({one.heldout_baseline.fvu.value:.2f})",
                    f"{one.heldout.dead.value:.0%}",
                    *(
                        f"{cell(scored.scores[key], '.2f')} ({_value(scored.baseline[key])})"
                        if scored
                        else "n/a"
                        for key in list(HEADLINE)[1:]
                    ),
                ]
            )
        fvu, *scores = HEADLINE.values()
        return Table(title, ["[95%] (random)", "L0", fvu, "Dead", *scores], rows)

    def differences_table(self, setting: str, l0: int | None = None) -> Table:
        cells: dict[str, dict[str, str]] = {}
        for d in self.differences:
            if (d.setting, d.l0) == (setting, l0):
                spec = "+.3f" if d.measure == "fvu" else "+.2f"
                text = f"{d.difference:{spec}}\n{d.verdict}"
                cells.setdefault(f"{d.first} − {d.second}", {})[d.measure] = text
        rows = [[pair, *(row.get(key, "n/a") for key in HEADLINE)] for pair, row in cells.items()]
        where = f"at L0 {l0}" if l0 else "at equal L0, averaged over the L0s"
        return Table(f"Differences {where}: {setting}", ["Pair", *HEADLINE.values()], rows)

    def sanity_table(self) -> Table:
        cells = {
            (c.score, c.check): f"{cell(c.correlation, '+.2f')}\n{c.verdict}" for c in self.sanity
        }
        rows = [
            [MEASURES[score], *(cells.get((score, c), "n/a") for c in CHECKS)] for score in SCORES
        ]
        return Table("Sanity checks", ["Rank correlation [95%]", *CHECKS.values()], rows)

    def dense_table(self, setting: str) -> Table:
        found = [one for one in self.dense if one.setting == setting]
        l0s = sorted({l0 for one in found for l0 in one.counts})
        rows = [
            [
                one.recipe,
                " / ".join(cell(one.counts.get(l0), ".0f") for l0 in l0s),
                *(
                    f"{cell(score, '.2f')} ({_value(one.all_latents[key])})"
                    for key, score in one.scores.items()
                ),
            ]
            for one in found
        ]
        columns = [
            "[95%] (all latents)",
            f"Count at L0 {' / '.join(map(str, l0s))}",
            "Sort",
            "Contrastive",
        ]
        return Table(f"Latents that fire on over {DENSE:.0%} of tokens: {setting}", columns, rows)

    def tables(self) -> list[Table]:
        tables = []
        for setting in self.settings:
            tables.append(self.points_table(setting, self.having("recipe", setting=setting)))
            tables += [self.differences_table(setting), self.dense_table(setting)]
        tables.append(self.points_table("Baselines", self.having("baseline")))
        tables += [self.sanity_table()] * bool(self.sanity)
        judge = [f"Judge: {e.judge}. {e.judge_description}" for e in [self.evaluation] if e]
        return [
            *(table for table in tables if table.rows),
            *link(self.report, judge + self.warnings()),
        ]

    def records(self) -> dict[str, list[dict[str, Any]]]:
        """Every result as plain values, one list for each kind."""
        lists: dict[str, Sequence[object]] = {
            "differences": self.differences,
            "sanity": self.sanity,
            "dense": self.dense,
        }
        points = {"points": [_record(one) for one in self.measured]}
        return points | {name: [store.plain(one) for one in rows] for name, rows in lists.items()}

    def spreadsheets(self) -> dict[str, list[dict[str, Any]]]:
        return {name: [_flat(row) for row in rows] for name, rows in self.records().items()}

    def to_dict(self) -> dict[str, Any]:
        judge = self.evaluation.judge if self.evaluation else None
        about = {"report": str(self.report), "judge": judge, "failures": self.design.failures}
        return about | self.records()


def _value(estimate: Estimate | None) -> str:
    return cell(estimate and estimate.value, ".2f")


def _record(one: Measured) -> dict[str, Any]:
    ours, random, scored = one.heldout, one.heldout_baseline, one.evaluation
    found = vars(one.point) | {
        "target_l0": one.point.l0,
        "missed_l0": one.missed_l0,
        "coefficient": one.coefficient,
        "folder": one.point.folder,
        **{name: getattr(ours, name) for name in ("l0", "fvu", "mse", "dead")},
        "dense_latents": one.dense,
        "loss_increase": ours.loss and ours.loss.increase,
        "evaluation_loss": one.loss,
        "too_rare": scored and scored.too_rare,
        "scores": scored.scores if scored else {},
        "baseline": {"l0": random.l0, "fvu": random.fvu} | (scored.baseline if scored else {}),
    }
    return store.plain(found)


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"fvu": {"value": 1, "low": 0}} becomes {"fvu": 1, "fvu_low": 0}."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        name = prefix if key == "value" else f"{prefix}_{key}".lstrip("_")
        flat |= _flat(value, name) if isinstance(value, dict) else {name: value}
    return flat
