"""What the experiments of `unmix toy` found about superposition."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from unmix.core.stats import Estimate, share
from unmix.reports.figures import INK, OURS, RANDOM, SECOND
from unmix.reports.sheet import Section, Sheet, heat

PHASES = {"dropped": RANDOM, "has the dimension": SECOND, "shares it": OURS}
PLATEAUS = {"1": 1, "3/4": 3 / 4, "2/3": 2 / 3, "1/2": 1 / 2, "2/5": 2 / 5, "3/8": 3 / 8}
SHAPES = ["own axis", "tetrahedron", "triangle", "opposite pair", "pentagon", "square antiprism"]
NEAR = 0.006  # how close a feature must be to count as on a plateau


def _arrows(axes: Axes, weight: np.ndarray) -> None:
    for i, (x, y) in enumerate(weight.T):
        colour = colormaps["viridis"](0.15 + 0.7 * i / max(1, weight.shape[1] - 1))
        axes.plot([0, x], [0, y], "-o", color=colour, markevery=[1], markersize=4, linewidth=1.4)
        if np.hypot(x, y) > 0.3:
            axes.text(1.25 * x, 1.25 * y, str(i), ha="center", va="center", fontsize=7)
    reach = 1.45 * max(1, np.abs(weight).max())
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect=1)
    axes.axis("off")


@dataclass(frozen=True, repr=False, kw_only=True)
class Worked(Sheet):
    """Exact expected losses, by density: with ReLU, without, and with one feature dropped."""

    weight: list[list[float]]
    densities: list[float]
    losses: dict[str, list[float]]
    shown: list[int]
    break_even: float
    dimensionality: float
    mixtures: dict[str, float]

    title = "Three features in two dimensions"

    @property
    def conclusion(self) -> str:
        return (
            "Superposition beats dropping a feature while each is active under "
            f"{self.break_even:.3f} of the time, and only with the ReLU, which clips the "
            f"interference. Each feature has {self.dimensionality:.3f} of a dimension. These "
            "figures are exact, and so have no intervals."
        )

    def sections(self) -> list[Section]:
        rows = [
            [f"{self.densities[i]:g}", *(f"{loss[i]:.4g}" for loss in self.losses.values())]
            for i in self.shown
        ]
        text = (
            "The directions are 120° apart and nothing is trained. Each feature is 1 with "
            "probability p, or else 0."
        )
        indices = [[name, f"{value:.3f}"] for name, value in self.mixtures.items()]
        return [
            Section("Expected loss", text, self._figure, ["p", *self.losses], rows),
            Section(
                "For reference in unmix shapes", columns=["Cloud", "Mixture index"], rows=indices
            ),
        ]

    def _figure(self) -> Figure:
        left, right = (figure := Figure((8, 2.8))).subplots(1, 2, width_ratios=[1, 2])
        _arrows(left, np.array(self.weight))
        for (name, loss), colour in zip(self.losses.items(), (OURS, SECOND, RANDOM), strict=True):
            right.plot(self.densities, loss, color=colour, label=name)
        right.plot(self.break_even, self.break_even, "o", color=INK, label="Break-even")
        right.set(xlabel="p", ylabel="Expected loss", xlim=(0, 0.7), ylim=(0, 1.2))
        right.legend()
        return figure


@dataclass(frozen=True)
class Toy:
    """A trained model. `baseline` is the least loss without superposition."""

    density: float
    weight: list[list[float]]
    bias: list[float]
    dimensionality: list[float]
    loss: Estimate
    baseline: float

    @property
    def stored(self) -> list[int]:
        return np.flatnonzero(np.linalg.norm(self.weight, axis=0) > 0.5).tolist()


def _size(models: list[Toy]) -> str:
    dimensions, features = np.shape(models[0].weight)
    return f"{features} features in {dimensions} dimension{'s' * (dimensions > 1)}"


def _losses(models: list[Toy]) -> tuple[list[str], list[list[str]]]:
    rows = [
        [f"{m.density:.3g}", str(len(m.stored)), f"{m.loss:.4f}", f"{m.baseline:.4f}"]
        for m in models
    ]
    return ["Density", "Features stored", "Loss", "Loss without superposition"], rows


@dataclass(frozen=True, repr=False, kw_only=True)
class Sparsity(Sheet):
    relu: bool
    models: list[Toy]

    @property
    def title(self) -> str:
        return f"{_size(self.models)}, {'with' if self.relu else 'without'} ReLU"

    @property
    def conclusion(self) -> str:
        first, last = self.models[0], self.models[-1]
        said = f"At density {first.density:.3g} the model stores {len(first.stored)} feature(s)"
        said += f"; at {last.density:.3g}, {len(last.stored)}." if first is not last else "."
        packed = sum(
            len(m.stored) > len(m.weight) and m.loss.high < m.baseline for m in self.models
        )
        return f"{said} Superposition clearly pays in {packed} of the {len(self.models)} models."

    def sections(self) -> list[Section]:
        text = "Feature 0 matters most. In WᵀW, blue is positive and orange negative."
        return [Section("As features grow sparse", text, self._figure, *_losses(self.models))]

    def _figure(self) -> Figure:
        models, flat = (
            self.models[:: 1 + (len(self.models) - 1) // 8],
            len(self.models[0].weight) == 2,
        )
        figure = Figure((8, 0.3 + min(2.2, 8 / len(models)) * (1 + flat)))
        for column, model in zip(
            figure.subplots(1 + flat, len(models), squeeze=False).T, models, strict=True
        ):
            weight = np.array(model.weight)
            if flat:
                _arrows(column[0], weight)
            heat(column[-1], weight.T @ weight, 1.2)
            column[-1].set(aspect=1, xticks=[], yticks=[])
            column[-1].spines[:].set_visible(True)
            column[0].set_title(f"Density {model.density:.3g}", loc="center")
        return figure


@dataclass(frozen=True, repr=False, kw_only=True)
class Phases(Sheet):
    """What becomes of the second feature [density][importance], as a number in `PHASES`."""

    densities: list[float]
    importances: list[float]
    trained: list[list[int]]
    theory: list[list[int]]
    starts: int

    title = "Two features in one dimension"

    @property
    def agreement(self) -> Estimate:
        same = np.equal(self.trained, self.theory)
        return share(int(same.sum()), same.size)

    @property
    def conclusion(self) -> str:
        commonest = np.bincount(np.ravel(self.theory)).max() / np.size(self.theory)
        return (
            f"Training agrees with theory in {self.agreement:.0%} of the cells; always naming the "
            f"commonest phase would give {commonest:.0%}."
        )

    def sections(self) -> list[Section]:
        grids = self.trained, self.theory
        rows = [
            [name, *(str(np.equal(g, i).sum()) for g in grids)] for i, name in enumerate(PHASES)
        ]
        text = (
            f"Each cell is the best of {self.starts} starts. Theory compares three fixed solutions."
        )
        return [
            Section(
                "The phase diagram",
                text,
                self._figure,
                ["The second feature", "Trained", "Theory"],
                rows,
            )
        ]

    def _figure(self) -> Figure:
        figure, colours = Figure((8, 3.3)), ListedColormap(list(PHASES.values()))
        panels = figure.subplots(1, 2, sharey=True)
        for axes, name, grid in zip(
            panels, ("Trained", "Theory"), (self.trained, self.theory), strict=True
        ):
            axes.pcolormesh(
                np.log10(self.importances),
                np.log10(self.densities),
                grid,
                cmap=colours,
                vmin=0,
                vmax=2,
            )
            axes.set(title=name, xlabel="Importance of the second feature")
            axes.set_xticks([-1, 0, 1], ["0.1", "1", "10"])
        panels[0].set_yticks([-2, -1, 0], ["0.01", "0.1", "1"])
        panels[0].set_ylabel("Density")
        figure.legend(
            handles=[Patch(color=c, label=n.capitalize()) for n, c in PHASES.items()],
            loc="outside right upper",
        )
        return figure


@dataclass(frozen=True, repr=False, kw_only=True)
class Plateaus(Sheet):
    models: list[Toy]

    @property
    def title(self) -> str:
        return f"The geometry of {_size(self.models)}"

    @cached_property
    def counts(self) -> dict[str, tuple[int, float]]:
        """Features on each plateau, and in as wide a band beside it, off every plateau."""
        values = np.ravel([model.dimensionality for model in self.models])
        places = np.array(list(PLATEAUS.values()))
        grid = np.linspace(-0.05, 0.05, 201)

        def free(points: np.ndarray) -> np.ndarray:
            return np.abs(points[:, None] - places).min(1) > NEAR

        found = {}
        for name, place in PLATEAUS.items():
            beside = (free(values) & (np.abs(values - place) < 0.05)).sum()
            width = 0.1 * (free(place + grid) & (place + grid < 1)).mean()
            found[name] = (
                int((np.abs(values - place) <= NEAR).sum()),
                float(beside * 2 * NEAR / width),
            )
        return found

    @property
    def plateaus(self) -> list[str]:
        return [name for name, (on, beside) in self.counts.items() if on >= 3 and on > 3 * beside]

    @property
    def conclusion(self) -> str:
        return (
            f"Features settle at these shares of a dimension: {', '.join(self.plateaus) or 'none'}."
        )

    def sections(self) -> list[Section]:
        rows = [
            [name, shape, str(on), f"{beside:.1f}", "plateau" * (name in self.plateaus)]
            for shape, (name, (on, beside)) in zip(SHAPES, self.counts.items(), strict=True)
        ]
        columns = ["Share", "Shape", f"Features within {NEAR}", "In as wide a band nearby", ""]
        text = (
            "Each dot is one feature of one model. A plateau holds three features or more, and "
            "over three times as many as lie beside it."
        )
        return [
            Section("Dimensions per feature", text, self._figure, columns, rows),
            Section("Losses", "", None, *_losses(self.models), folded=True),
        ]

    def _figure(self) -> Figure:
        axes, chance = (figure := Figure((8, 3.8))).subplots(), np.random.default_rng(0)
        for model in self.models:
            spread = np.exp(chance.uniform(-0.025, 0.025, len(model.dimensionality)))
            axes.plot(
                spread / model.density,
                model.dimensionality,
                ".",
                color=OURS,
                markersize=3,
                alpha=0.7,
            )
        for shape, (name, place) in zip(SHAPES, PLATEAUS.items(), strict=True):
            axes.axhline(place, color=RANDOM, linewidth=0.5, zorder=0)
            side = "top" if name == "3/8" else "bottom" if name == "2/5" else "center"
            axes.text(
                1.01,
                place,
                f"{name} {shape}",
                transform=axes.get_yaxis_transform(),
                va=side,
                fontsize=8,
            )
        axes.set(xscale="log", xlabel="1 / density", ylabel="Share of a dimension")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" * (str(round(x))[0] in "25"))
        return figure
