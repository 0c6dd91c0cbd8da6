"""Results that are a list of sections, from which both their tables and their page are made."""

import posixpath
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

import unmix
from unmix.core import store
from unmix.core.display import Result, Table, link
from unmix.core.stats import Estimate
from unmix.reports import figures
from unmix.reports.figures import OURS, RANDOM, SECOND
from unmix.reports.page import TEMPLATES

# Clear in the middle, so that it reads on light and dark paper.
SIGNED = LinearSegmentedColormap.from_list(
    "signed", [(0, SECOND), (0.5, SECOND + "00"), (0.5, "#3b76e800"), (1, "#3b76e8")], 63
)


@dataclass(frozen=True)
class Section:
    """A `folded` table is only on the page. `links` has an address, or None, for each row."""

    title: str
    text: str = ""
    figure: Callable[[], Figure] | None = None
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    links: Sequence[str | None] | None = None
    folded: bool = False
    answer: str = ""
    more: str | None = None  # the address of a page with the details

    @property
    def table(self) -> Table:
        return Table("", self.columns, self.rows)


@dataclass(frozen=True, repr=False, kw_only=True)
class Sheet(Result):
    notes: list[str] = field(default_factory=list)
    report: Path | None = None

    @property
    def title(self) -> str:
        raise NotImplementedError

    @property
    def conclusion(self) -> str:
        raise NotImplementedError

    def sections(self) -> list[Section]:
        raise NotImplementedError

    def tables(self) -> list[Table]:
        found = [
            Table(
                f"{s.title} {s.answer}".strip(),
                s.columns,
                () if s.folded else s.rows,
                [s.text] * bool(s.text),
            )
            for s in self.sections()
        ]
        said = [self.conclusion] * (self.conclusion not in "".join(found[-1].notes)) + self.notes
        return [*found, *[Table("What this shows", [], [], said)] * bool(said), *link(self.report)]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"conclusion": self.conclusion}

    def page(self, folder: Path, home: str) -> Iterator[str]:
        """Saves each figure as a PDF in `folder`, to which `home` leads from the page."""
        sections, drawn = self.sections(), {}

        def relative(address: str | None) -> str | None:  # a page gets shared, so it names no root
            here = folder.resolve().as_uri()
            return address and f"{home}/{posixpath.relpath(address, here)}"

        sections = [replace(s, links=s.links and [*map(relative, s.links)]) for s in sections]
        # The browser draws the text, in its own fonts.
        with figures.styled(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            for number, section in enumerate(sections, 1):
                if section.figure:
                    figure = section.figure()
                    with store.atomic(folder / "figures" / f"{number}.pdf") as scratch:
                        figure.savefig(scratch, format="pdf")
                    drawn[number] = figures.svg(figure)
        return TEMPLATES.get_template("sections.html").generate(
            sheet=self, sections=sections, drawn=drawn, home=home, version=unmix.__version__
        )


def intervals(
    rows: dict[str, Estimate], label: str, ours: int = 1, line: float | None = 0
) -> Figure:
    """Estimates, one above another. The first `ours` stand out from their controls."""
    axes = (figure := Figure((8, 0.55 + 0.23 * len(rows)))).subplots()
    for row, estimate in enumerate(rows.values()):
        colour = OURS if row < ours else RANDOM
        axes.plot([estimate.low, estimate.high], [row, row], color=colour, linewidth=1.6)
        axes.plot(estimate.value, row, "o", color=colour, markersize=5)
    if line is not None:
        axes.axvline(line, color=RANDOM, linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(rows)), [name[:44] for name in rows], parse_math=False)
    axes.set_xlabel(label, parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", linewidth=0.6)
    axes.set_axisbelow(True)
    return figure


def key(figure: Figure, matrix: Any, **options: Any) -> None:
    """A colour bar in vectors, since the page loads no images."""
    bar: Any = figure.colorbar(matrix, **options)
    bar.solids.set_rasterized(False)


def heat(axes: Axes, values: Any, most: float) -> Any:
    """A matrix as it is printed, blue above zero and orange below."""
    axes.invert_yaxis()
    values = np.asarray(values, float)
    rows, columns = (np.arange(size + 1) - 0.5 for size in values.shape)
    return axes.pcolormesh(columns, rows, values, cmap=SIGNED, vmin=-most, vmax=most, linewidth=0)
