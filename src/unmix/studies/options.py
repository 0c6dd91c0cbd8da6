"""The options of each step, stated once for Python and the command line. Imports no torch."""

import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from unmix.core.errors import UnmixError

MAX_WIDTH = 2**22
MAX_TOKENS = 10**12
MAX_SEED = 2**31 - 1
MAX_QUESTIONS = 10**6


def count(value: int | float | str, name: str, most: int, least: int = 1) -> int:
    """A whole number, which may be written as 400k, 2M, 1.5B or 1e6."""
    text = re.sub(r"_|,(?=\d{3}\b)", "", str(value).strip().lower())
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?(?:e\+?\d\d?)?)([kmb]?)", text)
    number = Decimal(match[1]) * 1000 ** " kmb".index(match[2] or " ") if match else None
    if number is None or not least <= number <= most or number != int(number):
        raise UnmixError(
            f"--{name} must be a whole number from {least:,} to {most:,}, not '{value}'. "
            "Short forms such as 400k and 2M work."
        )
    return int(number)


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """How to train.

    Parameters
    ----------
    site
        Where to read, such as resid_pre.3, mlp_out.5 or a module path. Default: the input of the
        middle block.
    recipe
        topk or topk-fixed.
    width
        Number of latents. Default: the power of two from 4 to 8 times the site's width.
    l0
        Latents active on a token.
    tokens
        Training budget, such as 400k or 2M. The text repeats if it is shorter.
    context
        Tokens that the model sees at once. Default: 128.
    heldout
        Text, or a file of activations, to measure on. Default: 5% of the input, set aside.
    column
        The column that holds the text. Default: text, messages or input_ids.
    auxk
        Add the AuxK loss, which revives dead latents.
    keep_outliers
        Also train on tokens whose norm is over 5 times the median.
    cache_gb
        Most disk to use for activations that a later pass or the survey needs.
    """

    site: str | None = None
    recipe: str = "topk"
    width: int | str | None = None
    l0: int = 32
    tokens: int | str = "1M"
    context: int | None = None
    heldout: list[str] | None = None
    column: str | None = None
    auxk: bool = False
    keep_outliers: bool = False
    cache_gb: float = 4.0

    def __post_init__(self) -> None:
        l0 = count(self.l0, "l0", MAX_WIDTH)
        count(self.tokens, "tokens", MAX_TOKENS, 1000)
        if self.width is not None:
            check_l0(l0, count(self.width, "width", MAX_WIDTH, 2))
        if self.context is not None:
            count(self.context, "context", 2**15, 8)
        if not self.cache_gb >= 0:
            raise UnmixError(f"--cache-gb must be 0 or more, not {self.cache_gb}.")


def check_l0(l0: int, width: int) -> None:
    if l0 > width:
        raise UnmixError(
            f"--l0 {l0} asks for more active latents than the {width} there are. "
            "Lower --l0 or raise --width."
        )


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """How to score.

    Parameters
    ----------
    judge
        Who answers the questions. local needs no key.
    pairs
        Your own sentence pairs: a table with columns positive, negative and concept.
    questions
        Questions for each eval and each dictionary.
    """

    judge: str = "local"
    pairs: Path | None = None
    questions: int | str = 1000

    def __post_init__(self) -> None:
        count(self.questions, "questions", MAX_QUESTIONS)
