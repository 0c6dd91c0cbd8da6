"""A comparison's figures. Draw them inside `figures.styled`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from unmix.core.stats import Estimate
from unmix.evals.points import MEASURES, UNTRAINED, Measured
from unmix.evals.sanity import series
from unmix.evals.scores import SCORES
from unmix.reports.comparison import BASELINES, HEADLINE, Comparison
from unmix.reports.figures import INK, OURS, RANDOM

# Distinct to colour-blind readers, and on both a light and a dark page.
COLOURS = ["#d55e00", "#2f7ed8", "#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#8e6bd6", "#8c9a2b"]
MARKERS = "osD^vP<X>"
DASHES = dict(zip(BASELINES, ["-", "--", "-.", ":"], strict=True))

Reading = Callable[[Measured], Estimate | None]


def draw(comparison: Comparison) -> dict[str, Figure]:
    """Every figure that the comparison has data for, by file name."""
    every = comparison.having("recipe")
    recipes = dict.fromkeys(one.point.recipe for one in every)
    styles = {
        recipe: {"color": colour, "marker": marker}
        for recipe, colour, marker in zip(recipes, cycle(COLOURS), cycle(MARKERS))
    }
    scores = list(HEADLINE)[1:] if comparison.evaluation else []
    found = {}
    for number, setting in enumerate(comparison.settings, 1):
        baselines = comparison.having("baseline") if number == 1 else []
        runs = comparison.having("recipe", setting=setting)
        found[f"recipes-{number}"] = _tradeoff(runs, baselines, scores, styles)
    for axis in ("width", "tokens"):
        if len({getattr(one.point, axis) for one in every}) > 1:
            found[axis] = _scaling(every, axis, ["fvu", *scores], styles)
    if comparison.sanity and scores:
        found["sanity"] = _sanity(comparison.measured)
    return found


def _tradeoff(
    runs: Sequence[Measured], baselines: Sequence[Measured], scores: list[str], styles: dict
) -> Figure:
    figure = Figure((9, 3.7))
    first, *others = figure.subplots(1, 1 + len(scores), sharex=True, squeeze=False)[0]
    _curves(first, runs, lambda one: one.heldout.mse.value, lambda one: one.heldout.l0, styles)
    first.set(yscale="log", title="Active latents (L0)")
    _plain(first.yaxis, 2)
    for axes, score in zip(others, scores, strict=True):
        _curves(axes, runs, lambda one: one.heldout.mse.value, _reader(score), styles)
        axes.set(title=f"{MEASURES[score]}: accuracy")
        for kind, dashes in DASHES.items():
            level = [
                e.value for b in baselines if b.point.recipe == kind and (e := b.estimate(score))
            ]
            if level:
                colour = INK if kind == UNTRAINED else RANDOM
                axes.axhline(
                    fmean(level), color=colour, ls=dashes, lw=1, label=BASELINES[kind], zorder=0
                )
    for axes in figure.axes:
        axes.set(xlabel="MSE")
    return _legend(figure)


def _scaling(runs: Sequence[Measured], axis: str, measures: list[str], styles: dict) -> Figure:
    """At the middle L0, and the first value of everything else."""
    l0s = sorted({one.point.l0 or 0 for one in runs})
    held = {name: getattr(runs[0].point, name) for name in {"site", "width", "tokens"} - {axis}}
    held["l0"] = l0s[(len(l0s) - 1) // 2]
    runs = [one for one in runs if held.items() <= vars(one.point).items()]
    figure = Figure((9, 3.3))
    for axes, measure in zip(
        figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True
    ):
        _curves(axes, runs, lambda one: getattr(one.point, axis), _reader(measure), styles)
        label = {"width": "Latents", "tokens": "Training tokens"}[axis]
        axes.set(title=MEASURES[measure], xscale="log", xlabel=f"{label}, at L0 {held['l0']}")
        axes.set_xticks(sorted({getattr(one.point, axis) for one in runs}))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if axis == "tokens" else "{x:,.0f}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    return _legend(figure)


def _sanity(measured: Sequence[Measured]) -> Figure:
    figure, along = Figure((9, 6.4)), series(measured)
    labels = {"steps": "Training tokens", "width": "Latents", "loss": "Evaluation loss"}
    grid = figure.subplots(3, len(SCORES), sharey=True)
    for row, (check, xs) in zip(grid, along.items(), strict=True):
        for axes, score in zip(row, SCORES, strict=True):
            found = [(x, e, one) for one, x in xs.items() if (e := one.estimate(score))]
            line = "-" if check != "loss" else "none"
            _bars(
                axes,
                [x for x, _, _ in found],
                [e for _, e, _ in found],
                color=OURS,
                marker="o",
                ls=line,
                label="L1 at a fixed coefficient",
            )
            random = [
                (x, b)
                for x, _, one in found
                if one.evaluation and (b := one.evaluation.baseline[score])
            ]
            axes.plot(
                [x for x, _ in random],
                [b.value for _, b in random],
                "s",
                color=RANDOM,
                ms=3,
                label="Its random dictionary",
            )
            axes.set(xlabel=labels[check], title=MEASURES[score] if check == "steps" else "")
            if check != "loss" and found:
                axes.set_xscale("log")
                _plain(axes.xaxis, 10 if check == "steps" else 4)
            if check == "steps":
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        row[0].set(ylabel="Accuracy")
    return _legend(figure)


def _reader(measure: str) -> Reading:
    return lambda one: one.estimate(measure)


def _curves(
    axes: Axes, runs: Sequence[Measured], x: Callable[[Measured], float], y: Reading, styles: dict
) -> None:
    """Each run with its interval, and for each recipe a line through the means over seeds."""
    for recipe, style in styles.items():
        found = [
            (one.point, x(one), e) for one in runs if one.point.recipe == recipe and (e := y(one))
        ]
        cells = defaultdict(list)
        for point, across, estimate in found:
            cells[point.l0, point.width, point.tokens].append((across, estimate.value))
        means = [
            [fmean(column) for column in zip(*cells[key], strict=True)] for key in sorted(cells)
        ]
        axes.plot([m[0] for m in means], [m[1] for m in means], color=style["color"], lw=1.3)
        _bars(axes, [f[1] for f in found], [f[2] for f in found], **style, ls="none", label=recipe)


def _bars(axes: Axes, xs: Sequence[float], found: Sequence[Estimate], **style: Any) -> None:
    axes.vlines(
        xs, [e.low for e in found], [e.high for e in found], style["color"], lw=1, alpha=0.4
    )
    axes.plot(xs, [e.value for e in found], ms=4, lw=1.3, **style)
    axes.grid(axis="y", linewidth=0.6)
    axes.set_axisbelow(True)


def _plain(axis: Any, base: int) -> None:
    axis.set_major_locator(LogLocator(base))
    axis.set_minor_locator(LogLocator(base))
    axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axis.set_minor_formatter(NullFormatter())


def _legend(figure: Figure) -> Figure:
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    columns = len(handles) if len(handles) <= 7 else 5
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=columns)
    return figure
