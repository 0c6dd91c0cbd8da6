"""A probe's report, with its monitor if it has one."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import unmix
from unmix.core.stats import Estimate
from unmix.probes.kinds import KINDS
from unmix.reports.figures import INK, OURS, RANDOM, SECOND, inline, ring
from unmix.reports.monitoring import Monitoring
from unmix.reports.page import TEMPLATES
from unmix.reports.probing import BASELINES, Probing, Score

_LEVELS = {"majority": "-", "ngrams": "--", "embeddings": ":", "untrained": "-."}


def render(probing: Probing, monitoring: Monitoring | None) -> Iterator[str]:
    def each_kind(scores: list[Score]) -> list[list[Score]]:
        groups = ([score for score in scores if score.kind == kind] for kind in probing.kinds)
        return [group for group in groups if len(group) > 1]

    return TEMPLATES.get_template("probe.html").generate(
        p=probing,
        m=monitoring,
        titles=BASELINES,
        by_site=[_scores(probing, group, by_site=True) for group in each_kind(probing.by_site)],
        by_strength=[_scores(probing, g, by_site=False) for g in each_kind(probing.by_strength)],
        histograms=monitoring and _histograms(monitoring),
        version=unmix.__version__,
    )


@inline
def _scores(probing: Probing, scores: list[Score], by_site: bool) -> Figure:
    figure, kind = Figure((8, 3.1)), KINDS[scores[0].kind]
    panels = figure.subplots(1, 2 if probing.control else 1, squeeze=False)[0]
    places, first = range(len(scores)), panels[0]
    _band(first, [score.accuracy for score in scores], OURS, "Test")
    first.plot([s.validation for s in scores], "x", color=INK, markersize=4, label="Validation")
    if probing.control:
        _band(first, [score.control for score in scores], SECOND, "Control task")
        _band(panels[1], [score.selectivity for score in scores], OURS, None)
        panels[1].axhline(0, color=RANDOM, linewidth=0.8)
        panels[1].set_title("Selectivity: task less control")
    for name, baseline in probing.baselines.items():
        style = {"linestyle": _LEVELS[name], "label": BASELINES[name]}
        first.axhline(baseline.accuracy.value, color=RANDOM, linewidth=1, **style)
    for place in (place for place in places if probing.chose(scores[place])):
        ring(first, place, scores[place].accuracy.value)
    where = "" if by_site else f" at {scores[0].site}"
    first.set_title(f"Accuracy of the {kind.title} probe{where}")
    first.set_ylim(top=min(first.get_ylim()[1], 1.03))
    names = [score.site if by_site else f"{score.strength:g}" for score in scores]
    label = "Site" if by_site else kind.regulariser
    if by_site and len(stems := {name.rpartition(".")[0] for name in names[1:]}) == 1:
        label = f"{(stem := stems.pop())}.N"
        names = [name.removeprefix(f"{stem}.").replace("resid_pre.0", "in") for name in names]
    step, slanted = 1 + len(names) // 17, max(map(len, names)) > 6
    for axes in panels:
        turn = {"rotation": 30, "ha": "right"} if slanted else {}
        axes.set_xticks(places[::step], names[::step], parse_math=False, **turn)
        axes.set_xlabel(label)
    figure.legend(loc="outside lower center", ncols=4 if probing.control else 7, fontsize=8)
    return figure


def _band(axes: Axes, found: Sequence[Estimate | None], colour: str, label: str | None) -> None:
    value, low, high = np.array([(e.value, e.low, e.high) for e in found if e]).T
    axes.plot(value, "o-", color=colour, linewidth=1.4, markersize=3.5, label=label)
    axes.fill_between(range(len(value)), low, high, color=colour, alpha=0.16, linewidth=0)


@inline
def _histograms(monitoring: Monitoring) -> Figure:
    checks = monitoring.checks
    columns = min(3, len(checks))
    rows = -(-len(checks) // columns)
    figure = Figure((8, 0.4 + 1.9 * rows))
    for number, check in enumerate(checks, 1):
        axes = figure.add_subplot(rows, columns, number)
        negatives, positives = check.counts
        axes.stairs(negatives, check.edges, fill=True, color=RANDOM, alpha=0.5, label="Negatives")
        axes.stairs(positives, check.edges, color=OURS, linewidth=1.4, label="Positives")
        axes.axvline(monitoring.calibration.threshold, color=SECOND, label="Threshold")
        axes.set_title(check.name[:36], parse_math=False)
        axes.set(xlabel="Score", ylabel="Texts" * (number % columns == 1 % columns))
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
