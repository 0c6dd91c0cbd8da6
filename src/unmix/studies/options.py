"""The options of each step, stated once for Python and the command line. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from unmix.core.errors import UnmixError
from unmix.core.options import Options, count, listed, one_of, positive

MAX_WIDTH = 2**22
MAX_TOKENS = 10**12
MAX_QUESTIONS = 10**6
MAX_DICTIONARIES = 2000
SKIPS = ("sanity", "baselines", "untrained", "scores")


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """How to read the input, and what else all the dictionaries of a job share.

    Parameters
    ----------
    context
        Tokens that the model sees at once. Default: 128.
    heldout
        Text, or a file of activations, to measure on. Default: 5% of the input, set aside.
    column
        The column that holds the text. Default: text, messages or input_ids.
    keep_outliers
        Also train on tokens whose norm is over 5 times the median.
    cache_gb
        Most disk to use for activations that a later pass or the survey needs.
    dtype
        The model's precision, float32 or bfloat16. Default: bfloat16 past 3 billion parameters.
    callback
        A function that gets each line of metrics.jsonl as a dict, as FILE.py:NAME.
    """

    context: int | None = None
    heldout: list[str] | None = None
    column: str | None = None
    keep_outliers: bool = False
    cache_gb: float = 4.0
    dtype: str | None = None
    callback: str | None = None

    def __post_init__(self) -> None:
        one_of(self.dtype, "dtype", ("float32", "bfloat16"))
        if self.context is not None:
            count(self.context, "context", 2**15, 8)
        if not self.cache_gb >= 0:
            raise UnmixError(f"--cache-gb must be 0 or more, not {self.cache_gb}.")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """What to train.

    Parameters
    ----------
    site
        Where to read, such as resid_pre.3, mlp_out.5 or a module path. Default: the input of the
        middle block.
    output_site
        Train a transcoder, which predicts this later site: mlp_out.3 from mlp_in.3.
    recipe
        l1, topk, topk-fixed, gated, tanh, jumprelu, jumprelu-paper, batchtopk or matryoshka; the
        baselines neurons, pca or random; or your own, as FILE.py:CLASS.
    width
        Number of latents. Default: the power of two from 4 to 8 times the site's width.
    l0
        Latents active on a token. Default: 32.
    coefficient
        Fix the weight of the penalty, in place of steering it to --l0.
    tokens
        Training budget, such as 400k or 2M. The text repeats if it is shorter.
    rate
        Peak learning rate. Default: derived from the budget and width.
    auxk
        Add the AuxK loss, which revives dead latents in the TopK family.
    snapshots
        Also keep this many earlier dictionaries, each at half of the next one's tokens.
    """

    site: str | None = None
    output_site: str | None = None
    recipe: str = "topk"
    width: int | str | None = None
    l0: int | None = None
    coefficient: float | None = None
    tokens: int | str = "1M"
    rate: float | None = None
    auxk: bool = False
    snapshots: int = 0

    def __post_init__(self) -> None:
        count(self.tokens, "tokens", MAX_TOKENS, 1000)
        count(self.snapshots, "snapshots", 20, 0)
        positive(self.coefficient, "coefficient")
        positive(self.rate, "rate")
        width = count(MAX_WIDTH if self.width is None else self.width, "width", MAX_WIDTH, 2)
        if self.l0 is not None:
            check_l0(count(self.l0, "l0", MAX_WIDTH), width)
            if self.coefficient is not None:
                raise UnmixError("Give --l0 or --coefficient, not both: each one sets the other.")


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """What to compare. Every combination of the values given is trained.

    Parameters
    ----------
    recipe
        Recipes, as for train.
    l0
        Latents active on a token.
    width
        Numbers of latents. Default: the power of two from 4 to 8 times the site's width.
    tokens
        Training budgets.
    site
        Where to read. Default: the input of the middle block.
    output_site
        Compare transcoders: one later site for each --site.
    seeds
        Runs of each combination. Default: one, and two at the middle L0 to show their spread.
    coefficient
        The fixed weight of the L1 penalty in the sanity checks.
    skip
        Parts to leave out: sanity, baselines, untrained (one of the baselines), scores.
    """

    recipe: Sequence[str] = ("l1", "topk", "topk-fixed", "gated", "tanh", "jumprelu")
    l0: Sequence[int] = (16, 32, 64)
    width: Sequence[str] | None = None
    tokens: Sequence[str] = ("1M",)
    site: Sequence[str] | None = None
    output_site: Sequence[str] | None = None
    seeds: int | None = None
    coefficient: float = 5.0
    skip: Sequence[str] = ()

    def __post_init__(self) -> None:
        listed(self, "recipe", "l0", "width", "tokens", *["skip"] * bool(self.skip))
        listed(self, "site", "output_site", repeats=True)
        if self.seeds is not None:
            count(self.seeds, "seeds", 100)
        positive(self.coefficient, "coefficient")
        if unknown := set(self.skip) - set(SKIPS):
            raise UnmixError(f"--skip takes {', '.join(SKIPS)}; not '{min(unknown)}'.")
        if self.output_site and len(self.output_site) != len(self.site or ()):
            raise UnmixError("Give one --output-site for each --site.")


def check_l0(l0: int, width: int) -> None:
    if l0 > width:
        raise UnmixError(
            f"--l0 {l0} asks for more active latents than the {width} there are. "
            "Lower --l0 or raise --width."
        )


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Options):
    """How to score.

    Parameters
    ----------
    judge
        Who answers: local or overlap, which need no key; anthropic:MODEL, openai:MODEL or
        hf:MODEL; file:PATH, to answer them yourself; or your own, as FILE.py:CLASS.
    pairs
        Your own sentence pairs: a table with columns positive, negative and concept.
    questions
        Questions for each eval and each dictionary. Default: 1,000, or 500 in a comparison.
    one_order
        Ask each question once, not also with its options swapped. Halves the cost.
    """

    judge: str = "local"
    pairs: Path | None = None
    questions: int | str | None = None
    one_order: bool = False

    def __post_init__(self) -> None:
        if self.questions is not None:
            count(self.questions, "questions", MAX_QUESTIONS)


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    """How to generate.

    Parameters
    ----------
    max_new_tokens
        Most tokens to write.
    temperature
        0 always takes the likeliest token.
    """

    max_new_tokens: int = 32
    temperature: float = 0.8

    def __post_init__(self) -> None:
        count(self.max_new_tokens, "max-new-tokens", 2**16)
        positive(self.temperature or None, "temperature")
