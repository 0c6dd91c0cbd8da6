"""The options of steering, for Python and the command line. Imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unmix.core.errors import UnmixError
from unmix.core.options import Options, count, listed, one_of, positive
from unmix.studies.probe_options import POOLINGS


@dataclass(frozen=True, kw_only=True)
class SourceOptions(Options):
    """Where the direction comes from.

    Parameters
    ----------
    data
        Files of labelled texts, of pairs (positive, negative), or of questions with two answers.
        The direction is the difference of their means.
    positive
        The class to steer towards. Default: the one named 1, true, yes or positive.
    pooling
        last, mean or max over an example's tokens. Default: mean; last for an answer.
    examples
        Most examples to read on each side. More are sampled, with a note.
    context
        Cut longer texts and pairs to this many tokens. Default: refuse those that do not fit.
    heads
        Steer this many attention heads (ITI), not the residual stream. Several numbers are tried.
    pair
        Two prompts, towards and away, in place of data (ActAdd).
    direction
        In place of data: a folder of probe, patch --das or audit; a direction's file; or a run's
        folder, with --latent.
    latent
        The latent to clamp. Its strength is in multiples of its maximum.
    """

    data: list[str] | None = None
    positive: str | None = None
    pooling: str | None = None
    examples: int = 500
    context: int | None = None
    heads: Sequence[int] | None = None
    pair: tuple[str, str] | None = None
    direction: Path | None = None
    latent: int | None = None

    def __post_init__(self) -> None:
        listed(self, "heads")
        one_of(self.pooling, "pooling", POOLINGS)
        count(self.examples, "examples", 10**6)
        if self.context is not None:
            count(self.context, "context", 2**20, 3)
        for heads in self.heads or ():
            count(heads, "heads", 10**5)
        if self.heads and self.data is None:
            raise UnmixError("--heads needs --data to choose them with.")
        if self.latent is not None and not isinstance(self.direction, str | Path):
            raise UnmixError("--latent needs its run's folder as --direction.")
        if self.pair is not None and (isinstance(self.pair, str) or len(self.pair) != 2):
            raise UnmixError("--pair takes two prompts: one towards the concept, one away.")


@dataclass(frozen=True, kw_only=True)
class EffectOptions(Options):
    """How to measure the effect. Questions need none: their answers' probability is the default.

    Parameters
    ----------
    classifier
        A Hugging Face text classifier.
    target
        The classifier's label to count. Default: the one named 1, true, yes or positive.
    words
        Count the samples that hold one of these. A final * stands for any ending.
    judge
        anthropic:MODEL, openai:MODEL or hf:MODEL, to rate samples for --concept.
    function
        FILE.py:NAME of your own function from prompts and texts to a number for each.
    concept
        The concept in a few words, such as 'the sea', for the judge and the prompt baseline.
    """

    classifier: str | None = None
    target: str | None = None
    words: Sequence[str] | None = None
    judge: str | None = None
    function: str | None = None
    concept: str | None = None

    def __post_init__(self) -> None:
        listed(self, "words")
        if sum(map(bool, (self.classifier, self.words, self.judge, self.function))) > 1:
            raise UnmixError("Give one of --classifier, --words, --judge and --function.")
        if self.judge and not self.concept:
            raise UnmixError("The judge needs to know what to look for. Give --concept.")
        if not all(word.strip("* ") for word in self.words or ()):
            raise UnmixError("One of the --words is empty.")


@dataclass(frozen=True, kw_only=True)
class SteerOptions(Options):
    """What to try, and on what.

    Parameters
    ----------
    site
        Where to steer. Default: six block outputs, evenly spaced.
    strength
        Strengths to try. Default: found at each site, from the budget.
    positions
        all, reply (from the prompt's last token on) or prompt. Default: reply for questions and
        heads, else all.
    budget
        Most that cross-entropy on neutral text may rise, in nats a token.
    max_perplexity
        Most that the samples' perplexity may be, in multiples of the unedited samples'.
    max_repetition
        Most that the samples' share of repeated trigrams may exceed the unedited samples'.
    prompts
        Prompts or questions to try it on. Default: questions held out of --data, or a built-in
        list.
    heldout
        Prompts or questions to report on. Default: two thirds of --prompts.
    neutral
        Texts to measure the cost on, ten or more. Default: a built-in list.
    baseline_prompt
        Instructions for the prompt baseline, of which validation picks one. Default: one from
        --concept, and one that shows examples.
    samples
        Samples, or most questions, for each condition of the test. Validation gets a quarter.
    null
        Number of null directions.
    """

    site: Sequence[str] | None = None
    strength: Sequence[float] | None = None
    positions: str | None = None
    budget: float = 0.15
    max_perplexity: float = 2.0
    max_repetition: float = 0.1
    prompts: Path | None = None
    heldout: Path | None = None
    neutral: Path | None = None
    baseline_prompt: Sequence[str] | None = None
    samples: int = 192
    null: int = 20

    def __post_init__(self) -> None:
        listed(self, "site", "strength", "baseline_prompt")
        one_of(self.positions, "positions", ("all", "reply", "prompt"))
        for name in ("budget", "max_perplexity", "max_repetition"):
            positive(getattr(self, name), name.replace("_", "-"))
        finite(*self.strength or ())
        count(self.samples, "samples", 10**5, 16)
        count(self.null, "null", 1000, 2)


def finite(*strengths: Any) -> None:
    if not all(math.isfinite(strength) for strength in strengths):
        raise UnmixError("--strength must be a number.")
