"""A comparison's report, and its figures and tables as files of their own."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import unmix
from unmix.core import store
from unmix.evals.differences import UNDECIDED
from unmix.evals.points import Measured
from unmix.reports import comparison_figures, figures
from unmix.reports.comparison import HEADLINE, Comparison
from unmix.reports.page import TEMPLATES


def render(comparison: Comparison, home: Path, figure_folder: Path) -> Iterator[str]:
    """Saves each figure as PNG and PDF. `home` leads from the page to the comparison's folder."""
    inline = {}
    for old in (*figure_folder.glob("*.png"), *figure_folder.glob("*.pdf")):
        if old.stem.split("-")[0] in ("recipes", "width", "tokens", "sanity"):
            old.unlink()
    with figures.styled():
        for name, figure in comparison_figures.draw(comparison).items():
            for kind in ("png", "pdf"):
                with store.atomic(figure_folder / f"{name}.{kind}") as scratch:
                    figure.savefig(scratch, format=kind, dpi=200)
            inline[name] = figures.svg(figure)

    def link(path: str) -> str:
        return quote((home / path).as_posix())

    def browsers(measured: list[Measured]) -> list[str]:
        return [
            link(f"{one.point.folder}/report.html") + "#features" * bool(one.evaluation)
            for one in measured
        ]

    return TEMPLATES.get_template("comparison.html").generate(
        c=comparison,
        figures=inline,
        link=link,
        browsers=browsers,
        findings={setting: list(_findings(comparison, setting)) for setting in comparison.settings},
        version=unmix.__version__,
    )


def _findings(comparison: Comparison, setting: str) -> Iterator[tuple[str, list[str]]]:
    """For each headline measure, its differences in sentences."""
    for measure, title in HEADLINE.items():
        found = [
            d
            for d in comparison.differences
            if (d.setting, d.measure, d.l0) == (setting, measure, None)
        ]
        beats: dict[str, list[str]] = {}
        for d in found:
            for winner, loser in ((d.first, d.second), (d.second, d.first)):
                if d.verdict == f"{winner} is better":
                    beats.setdefault(winner, []).append(loser)
        ranked = sorted(beats.items(), key=lambda pair: -len(pair[1]))
        said = [f"{winner} beats {', '.join(losers)}." for winner, losers in ranked]
        if ties := sum(d.verdict == UNDECIDED for d in found):
            said.append(f"Cannot tell apart: {ties} of {len(found)} pairs.")
        if said:
            yield title, said


def as_csv(rows: list[dict[str, Any]]) -> str:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: 0 for row in rows for key in row}))
    writer.writeheader()
    for row in rows:
        formulas = {
            k: f"'{v}" for k, v in row.items() if isinstance(v, str) and v[:1] in "=+-@\t\r"
        }
        writer.writerow(row | formulas)
    return text.getvalue()
