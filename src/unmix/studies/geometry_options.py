"""The options of toy models and shapes, for Python and the command line. Imports no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from unmix.core.errors import UnmixError
from unmix.core.options import count, listed, positive


@dataclass(frozen=True, kw_only=True)
class ToyOptions:
    """Each experiment has its own defaults, and takes only some of these.

    Parameters
    ----------
    features
        Default: 5 for sparsity, 40 for geometry, 512 for recovery.
    dimensions
        Default: 2 for sparsity, 6 for geometry, 128 for recovery.
    density
        How often a feature is active: one model for each value.
    importance
        Each feature matters this many times as much as the one before. Default: 0.9 for sparsity.
    linear
        Leave out the ReLU.
    correlated
        Sets of features that are active together, as 0,1 2,3.
    anticorrelated
        Sets of features that are never active together.
    grid
        Cells along each side of the phase diagram. Default: 20.
    steps
        Training steps.
    starts
        Random starts, of which each model keeps its best.
    active
        For recovery: features active on average. Default: 5.
    power
        For recovery: frequencies fall as rank to minus this. Default: 0.
    correlation
        For recovery: between the firings in each family of 8, from 0 to 1.
    hierarchy
        For recovery: in each family of 8, the rest fire only when the first does.
    planted
        For recovery: the folder of a sparsity or geometry experiment, to plant the features of its
        sparsest model.
    recipe
        For recovery. Default: all.
    width
        For recovery: numbers of latents. Default: twice the features.
    l0
        For recovery: latents active on average. Default: as many as features are.
    tokens
        For recovery: samples to train on. Default: 2M.
    """

    features: int | None = None
    dimensions: int | None = None
    density: Sequence[float] | None = None
    importance: float | None = None
    linear: bool = False
    correlated: Sequence[str] | None = None
    anticorrelated: Sequence[str] | None = None
    grid: int | None = None
    steps: int | None = None
    starts: int | None = None
    active: float | None = None
    power: float | None = None
    correlation: float | None = None
    hierarchy: bool = False
    planted: Path | None = None
    recipe: Sequence[str] | None = None
    width: Sequence[int] | None = None
    l0: int | None = None
    tokens: int | str | None = None

    def __post_init__(self) -> None:
        for name in ("correlated", "anticorrelated"):
            if isinstance(sets := getattr(self, name), list | tuple):
                spelt = [one if isinstance(one, str) else ",".join(map(str, one)) for one in sets]
                object.__setattr__(self, name, spelt)
        listed(self, "density", "correlated", "anticorrelated", "recipe", "width")
        limits = {
            "features": 2**14,
            "dimensions": 2**12,
            "grid": 200,
            "steps": 10**6,
            "starts": 256,
            "l0": 2**16,
        }
        for name, most in limits.items():
            if (value := getattr(self, name)) is not None:
                count(value, name, most, 2 if name in ("features", "grid") else 1)
        for width in self.width or ():
            count(width, "width", 2**16, 2)
        positive(self.importance, "importance")
        positive(self.active, "active")
        if not all(0 < density <= 1 for density in self.density or ()):
            raise UnmixError("--density is a share, above 0 and at most 1.")
        if not (0 <= (self.correlation or 0) < 1 and 0 <= (self.power or 0) <= 4):
            raise UnmixError("--correlation runs from 0 to below 1, and --power from 0 to 4.")
        for one in (*(self.correlated or ()), *(self.anticorrelated or ())):
            if not re.fullmatch(r"\d{1,6}(,\d{1,6})+", one):
                raise UnmixError(
                    f"A set of features is their numbers with commas, as 0,1; not '{one}'."
                )

    def over(self, defaults: dict, experiment: str) -> dict:
        """The experiment's settings: its defaults, with what was given."""
        given = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) is not f.default}
        if unknown := given.keys() - defaults.keys():
            raise UnmixError(f"--{min(unknown)} does not apply to {experiment}.")
        return defaults | given


@dataclass(frozen=True, kw_only=True)
class ShapeOptions:
    """What to look at: give one of words, dictionary and pairs.

    Parameters
    ----------
    words
        Words in their order round the circle; or weekdays, months, or a file with one on each line.
    site
        Where to read them. Default: the input of the block seven twelfths of the way up.
    frames
        Texts with {} where a word goes, or a file of them. Default: 40 built-in ones.
    ask
        Questions with {} whose answer is another of the words, to test whether the circle is used.
        Default: for weekdays and months, three that ask for the next one.
    step
        How far round the list the answer is: one number, or one for each question. Default: 1.
    dictionary
        A run folder: search its clusters of latents for shapes.
    top
        How many of those to show.
    pairs
        A table of word pairs with columns concept, negative and positive, or built-in: find each
        concept's direction in the unembedding.
    """

    words: Sequence[str] | None = None
    site: str | None = None
    frames: Sequence[str] | None = None
    ask: Sequence[str] | None = None
    step: Sequence[int] | None = None
    dictionary: Path | None = None
    top: int = 9
    pairs: Path | None = None

    def __post_init__(self) -> None:
        listed(self, "frames", "ask")
        listed(self, "words", "step", repeats=True)
        if sum(one is not None for one in (self.words, self.dictionary, self.pairs)) != 1:
            raise UnmixError("Give one of --words, --dictionary and --pairs.")
        if self.words is None and (self.site or self.frames or self.ask or self.step):
            raise UnmixError("--site, --frames, --ask and --step go with --words.")
        count(self.top, "top", 60)
