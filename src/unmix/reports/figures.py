"""The report's figures, as inline SVG that takes its colours from the page."""

import io
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import ParamSpec

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from unmix.evals.fidelity import DENSE
from unmix.evals.scores import SCORES, Evaluation
from unmix.reports.results import Training
from unmix.surveys.survey import Survey

P = ParamSpec("P")

INK, FAINT, OURS, RANDOM = "#1d2129", "#d9dce1", "#2459c4", "#8a8f99"
SECOND = "#d9730d"  # reads on both light and dark paper
_VARIABLES = {INK: "--ink", FAINT: "--rule", OURS: "--accent", RANDOM: "--random"}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "unmix",
    "pdf.fonttype": 42,
    "font.size": 9,
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": RANDOM,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "grid.color": FAINT,
    "legend.frameon": False,
    **dict.fromkeys(["xtick.color", "ytick.color"], RANDOM),
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], INK),
}


def styled() -> AbstractContextManager[None]:
    """Draw and save figures inside this."""
    return matplotlib.rc_context(matplotlib.rcParamsDefault | _STYLE | {"backend": "agg"})  # type: ignore[arg-type]


def svg(figure: Figure) -> Markup:
    file = io.StringIO()
    figure.savefig(file, format="svg", transparent=True)
    text = file.getvalue()
    text = re.sub(r"<metadata>.*?</metadata>", "", text[text.index("<svg") :], flags=re.DOTALL)
    for colour, variable in _VARIABLES.items():
        text = text.replace(colour, f"var({variable})")
    return Markup(text)  # matplotlib escapes the text in it


def ring(axes: Axes, x: float, y: float) -> None:
    axes.plot(x, y, "o", color=INK, markersize=11, fillstyle="none", label="Chosen")


def inline(draw: Callable[P, Figure]) -> Callable[P, Markup]:
    @wraps(draw)
    def drawn(*args: P.args, **kwargs: P.kwargs) -> Markup:
        with styled():
            return svg(draw(*args, **kwargs))

    return drawn


@inline
def scores(evaluation: Evaluation) -> Figure:
    figure = Figure((8, 2.3))
    axes = figure.subplots()
    sides = (
        ("Dictionary", evaluation.scores, OURS, "o", -0.14),
        ("Random dictionary", evaluation.baseline, RANDOM, "s", 0.14),
    )
    lowest = 0.45
    for label, found, colour, marker, shift in sides:
        axes.plot([], [], marker, color=colour, markersize=5, label=label)
        for row, key in enumerate(SCORES):
            if score := found[key]:
                axes.plot([score.low, score.high], [row + shift] * 2, color=colour, linewidth=1.6)
                axes.plot(
                    score.value, row + shift, marker, color=colour, markersize=5, clip_on=False
                )
                lowest = min(lowest, score.low - 0.02)
    axes.axvline(0.5, color=RANDOM, linewidth=0.8, linestyle="--", label="Chance")
    axes.set_yticks(range(len(SCORES)), [title for _, title in SCORES.values()])
    axes.set(xlim=(lowest, 1), ylim=(len(SCORES) - 0.5, -0.5), xlabel="Accuracy")
    axes.grid(axis="x", linewidth=0.6)
    axes.set_axisbelow(True)
    axes.tick_params(axis="y", length=0)
    figure.legend(loc="outside upper right", ncols=3)
    return figure


@inline
def curves(training: Training) -> Figure:
    figure = Figure((8, 2.1))
    tokens = [point.tokens for point in training.curve]
    panels = {
        "fvu": "Unexplained variance (FVU)",
        "l0": "Active latents (L0)",
        "dead": "Dead latents",
    }
    for axes, (name, title) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        values = [getattr(point, name) for point in training.curve]
        axes.plot(tokens, values, color=OURS, linewidth=1.4, clip_on=name == "fvu")
        axes.set(title=title, xlabel="Tokens", xlim=0, ylim=(0, 1.15 * max([*values, 0.01])))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(axis="y", linewidth=0.6)
    first, _, last = figure.axes
    first.plot(
        training.tokens, training.fvu, "o", color=INK, markersize=4, label="Held out", clip_on=False
    )
    first.legend()
    fvus = [training.fvu, *(point.fvu for point in training.curve)]
    first.set_ylim(0, min(1.15 * max(fvus), 4 * training.fvu) or 1)  # the first steps are off scale
    last.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


@inline
def density(surveys: Sequence[Survey]) -> Figure:
    figure = Figure((8, 2.3))
    axes = figure.subplots()
    edges = np.logspace(-np.log10(surveys[0].tokens) - 0.01, 0, 61)
    ours, random = (np.histogram(survey.frequency.numpy(), edges)[0] for survey in surveys)
    axes.stairs(ours, edges, fill=True, color=OURS, label="Dictionary")
    axes.stairs(random, edges, color=RANDOM, linewidth=1.4, label="Random dictionary")
    axes.axvline(DENSE, color=RANDOM, linewidth=0.8, linestyle="--", label="Dense beyond here")
    axes.set(xscale="log", xlabel="Share of tokens on which a latent fires", ylabel="Latents")
    axes.xaxis.set_major_formatter(
        lambda x, _: np.format_float_positional(x * 100, 8, trim="-") + "%"
    )
    axes.legend(loc="upper left")
    return figure
