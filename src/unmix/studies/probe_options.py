"""The options of probes and monitors, for Python and the command line. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from unmix.core.errors import UnmixError
from unmix.core.options import Options, count, listed, one_of, positive

KINDS = ("linear", "mlp", "mass-mean", "whitened", "sparse")
POOLINGS = ("last", "mean", "max")


@dataclass(frozen=True, kw_only=True)
class ColumnOptions(Options):
    """Where things are in a file.

    Parameters
    ----------
    column
        The column that holds the text. Default: text, sentence, statement or messages.
    label
        The column that holds the label. Default: label. In CoNLL-U: upos, or xpos, deprel, or a
        feature such as Number.
    group
        A column whose rows stay on one side of the split. In CoNLL-U, a comment: 'newdoc id'.
    """

    column: str | None = None
    label: str | None = None
    group: str | None = None


@dataclass(frozen=True, kw_only=True)
class ProbeOptions:
    """What to fit. Among the values given, validation accuracy chooses.

    Parameters
    ----------
    kind
        linear, mlp, mass-mean, whitened (mass-mean times the inverse covariance), or sparse.
        Default: linear, or sparse with --dictionary.
    site
        Where to read. Default: the input of the first block and the output of each.
    pooling
        last, mean or max, over a text's or a word's tokens. Default: last; mean for an encoder;
        max for a dictionary's latents.
    l2
        Penalties, each 1 / C in scikit-learn's terms. Default: 10000 to 1; for an MLP, 100 to 1.
    latents
        How many latents a sparse probe may read. Default: 1 4 16 64 256.
    hidden
        Hidden units in an MLP.
    control
        A column to key the control task on, such as the subject or the template. Default: the
        text's last word, or the word itself.
    untrained
        Also probe the same architecture with random weights. Doubles the time.
    context
        Cut longer texts to this many tokens. Default: refuse those that the model cannot read.
    """

    kind: Sequence[str] | None = None
    site: Sequence[str] | None = None
    pooling: str | None = None
    l2: Sequence[float] | None = None
    latents: Sequence[int] | None = None
    hidden: int = 256
    control: str | None = None
    untrained: bool = False
    context: int | None = None

    def __post_init__(self) -> None:
        listed(self, "kind", "site", "l2", "latents")
        one_of(self.pooling, "pooling", POOLINGS)
        for kind in self.kind or ():
            one_of(kind, "kind", KINDS)
        for l2 in self.l2 or ():
            positive(l2, "l2")
        for latents in self.latents or ():
            count(latents, "latents", 4096)
        count(self.hidden, "hidden", 2**14)
        if self.context is not None:
            count(self.context, "context", 2**20, 3)


@dataclass(frozen=True, kw_only=True)
class RateOptions:
    """How to set the threshold.

    Parameters
    ----------
    rate
        The false-positive rate to stay under, such as 0.05. Default: the folder's threshold.
    confidence
        How sure to be that the true rate is no higher. Default: 0.95.
    on_average
        Use the conformal threshold: it needs fewer negatives, and exceeds the rate up to half the
        time.
    positive
        The class to flag. Default: the one named 1, true, yes or positive.
    per_token
        Score every token, as in generation, and calibrate on each text's highest score.
    """

    rate: float | None = None
    confidence: float | None = None
    on_average: bool = False
    positive: str | None = None
    per_token: bool = False

    def __post_init__(self) -> None:
        for name, example in (("rate", "0.05 for 5%"), ("confidence", "0.95 for 95%")):
            if (value := getattr(self, name)) is not None and not 1e-9 <= value < 1:
                raise UnmixError(f"--{name} lies between 0 and 1, such as {example}; not {value}.")
        if self.on_average and self.confidence is not None:
            raise UnmixError("Give --confidence or --on-average, not both.")

    @property
    def wanted_confidence(self) -> float | None:
        return None if self.on_average else self.confidence or 0.95
