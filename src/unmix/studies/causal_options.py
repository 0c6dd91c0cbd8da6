"""The options of patching and audits, for Python and the command line. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from unmix.core.errors import UnmixError
from unmix.core.options import Options, count, listed, one_of
from unmix.core.site import KINDS


@dataclass(frozen=True, kw_only=True)
class DirectionOptions(Options):
    """A saved direction.

    Parameters
    ----------
    direction
        A folder of probe, steer or patch --das; a run's, with --latent; or a direction's file.
    latent
        The latent, if it is a run's folder.
    positive
        The concept's class. Default: the one named 1, true, yes or positive.
    """

    direction: Path | None = None
    latent: int | None = None
    positive: str | None = None

    def __post_init__(self) -> None:
        if self.latent is not None and self.direction is None:
            raise UnmixError("--latent needs its run's folder as --direction.")


@dataclass(frozen=True, kw_only=True)
class PatchOptions(Options):
    """What to patch.

    Parameters
    ----------
    pairs
        A table with columns base, source, base_answer and source_answer. Default: indirect-object
        prompts.
    maps
        Kinds of site to patch by layer and position, and heads for each head. Default: resid_pre
        and heads, unless a subspace is patched.
    das
        Learn a subspace of this rank at --site, and score it on held-out pairs.
    site
        Where DAS looks, such as resid_post.8 or mlp_hidden.8.
    heldout
        Held-out pairs for DAS. Default: half of --pairs.
    position
        Where a subspace is patched, counted back from the prompts' end.
    examples
        Most pairs to use, and to learn from. Default: 16 for maps, 512 for a subspace.
    counterfactual
        The second answer is what a patch should give, and not the source prompt's own.
    chat
        Put each prompt as a user's turn.
    """

    pairs: Path | None = None
    maps: Sequence[str] | None = None
    das: int | None = None
    site: str | None = None
    heldout: Path | None = None
    position: int = -1
    examples: int | None = None
    counterfactual: bool = False
    chat: bool = False

    def __post_init__(self) -> None:
        listed(self, "maps")
        for kind in self.maps or ():
            one_of(kind, "maps", list(KINDS))
        if (self.das is None) != (self.site is None):
            raise UnmixError("--das and --site go together, as in --das 1 --site resid_post.8.")
        if self.das is not None:
            count(self.das, "das", 4096)
        if self.heldout is not None and (self.das is None or self.pairs is None):
            raise UnmixError("--heldout goes with --das and --pairs.")
        if self.examples is not None:
            count(self.examples, "examples", 100_000)
        if self.position >= 0:
            raise UnmixError("--position counts back from the end: -1 is the last token.")


@dataclass(frozen=True, kw_only=True)
class AuditOptions(Options):
    """What to audit, and with what.

    Parameters
    ----------
    data
        Labelled texts. They are the concept, or with --direction what it is held against.
    test
        Other labelled files, to try transfer on.
    site
        Where to look, without --direction. Default: where a probe reads the label best.
    ask
        Text to put after each labelled one, such that the model's next word shows the concept:
        'Overall, it was'.
    answers
        The next word with the concept, and without: great terrible.
    pairs
        Pairs to patch, as for patch. Default: made from the labelled texts and --ask.
    dictionary
        A run folder whose latents to match. Default: that of --latent.
    neutral
        Texts to price steering on, and to erase from if there are no labelled ones.
    samples
        Most prompts, pairs or samples for each test.
    counterfactual
        The second answer is what a patch should give, and not the source prompt's own.
    chat
        Put each text as a user's turn.
    """

    data: list[str] | None = None
    test: list[str] | None = None
    site: Sequence[str] | None = None
    ask: str | None = None
    answers: tuple[str, str] | None = None
    pairs: Path | None = None
    dictionary: Path | None = None
    neutral: Path | None = None
    samples: int = 128
    counterfactual: bool = False
    chat: bool = False

    def __post_init__(self) -> None:
        listed(self, "site")
        count(self.samples, "samples", 10**5, 16)
        if self.answers is not None:
            given = [] if isinstance(self.answers, str) else [a.strip() for a in self.answers]
            if len(given) != 2 or not all(given) or given[0] == given[1]:
                raise UnmixError(
                    "--answers takes two different words: with the concept, and without."
                )
        if self.ask is not None and self.answers is None:
            raise UnmixError(
                "--ask needs --answers: the word with the concept, and the one without."
            )
        if self.data is None and (self.answers or self.test):
            raise UnmixError("--answers and --test need labelled texts as --data.")
