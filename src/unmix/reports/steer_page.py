"""The report of `unmix steer`."""

from collections.abc import Iterator

from matplotlib import colormaps
from matplotlib.figure import Figure

import unmix
from unmix.reports.figures import INK, OURS, RANDOM, SECOND, inline, ring
from unmix.reports.page import TEMPLATES
from unmix.reports.steering import CONDITIONS, Steering

_MARKS = {
    "unedited": (INK, "s"),
    "steered": (OURS, "o"),
    "null": (RANDOM, "D"),
    "prompted": (SECOND, "^"),
    "both": (SECOND, "o"),
}


def render(steering: Steering) -> Iterator[str]:
    return TEMPLATES.get_template("steer.html").generate(
        s=steering,
        titles=CONDITIONS,
        tested=_tested(steering),
        swept=_swept(steering),
        version=unmix.__version__,
    )


@inline
def _tested(steering: Steering) -> Figure:
    axes = (figure := Figure((8, 2.9))).subplots()
    axes.plot(*zip(*steering.nulls, strict=True), ".", color=RANDOM, label="Each null direction")
    for name, found in steering.conditions.items():
        (colour, marker), effect, cost = _MARKS[name], found.effect, found.cost
        x = cost.value if cost else 0
        axes.plot([x, x], [effect.low, effect.high], color=colour, linewidth=1.2)
        if cost:
            axes.plot([cost.low, cost.high], [effect.value] * 2, color=colour, linewidth=1.2)
        axes.plot(x, effect.value, marker, color=colour, label=CONDITIONS[name])
    return _finished(figure, steering)


@inline
def _swept(steering: Steering) -> Figure:
    axes = (figure := Figure((8, 3.2))).subplots()
    sites, start = list(dict.fromkeys(s.site for s in steering.sweep)), steering.unedited.value
    for number, site in enumerate(sites):
        own = [(s, s.effect) for s in steering.sweep if s.site == site and s.effect]
        colour = colormaps["viridis"](0.2 + 0.7 * number / max(1, len(sites) - 1))
        costs, effects = [0, *(s.cost for s, _ in own)], [start, *(e.value for _, e in own)]
        width = 2 if site == steering.site else 1
        axes.plot(costs, effects, ".-", color=colour, linewidth=width, label=site)
        for s, effect in own:
            if s.verdict == "chosen":
                axes.plot([s.cost] * 2, [effect.low, effect.high], color=INK, linewidth=1)
                ring(axes, s.cost, effect.value)
            elif s.fluency:
                axes.plot(s.cost, effect.value, "x", color=SECOND, label="Degenerate")
    axes.axhline(start, color=RANDOM, linewidth=0.8, label="No edit")
    if max(s.cost for s in steering.sweep) > 3 * steering.budget:
        axes.set_xscale("symlog", linthresh=1.5 * steering.budget, linscale=2)
        axes.set_xticks([steering.budget * times for times in (0, 0.5, 1, 2, 4, 8, 16)])
        axes.xaxis.set_major_formatter("{x:.2g}")
        axes.set_xlim(right=1.15 * min(max(s.cost for s in steering.sweep), 100))
    return _finished(figure, steering)


def _finished(figure: Figure, steering: Steering) -> Figure:
    (axes,) = figure.axes
    axes.axvline(steering.budget, color=RANDOM, linewidth=0.8, linestyle="--", label="Budget")
    axes.set(xlabel="Cost on neutral text, in nats a token", ylabel="Effect")
    handles, labels = axes.get_legend_handles_labels()
    named = dict(zip(labels, handles, strict=True))
    figure.legend(named.values(), named, loc="outside right upper", ncols=1 + len(named) // 15)
    return figure
