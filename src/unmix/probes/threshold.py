"""A threshold whose false-positive rate is fixed in advance, from the scores of negatives."""

import math
from fractions import Fraction

import numpy as np
from scipy.special import bdtr


def exceedances(negatives: int, rate: float, confidence: float | None) -> int:
    """How many of the negatives may lie above the threshold; −1 if no threshold will do.

    The true rate is above `rate` only if at most that many of them landed in its tail, which has a
    binomial probability. With no `confidence` this is split conformal: `rate` holds on average.
    """
    if confidence is None:
        return negatives - math.ceil((negatives + 1) * (1 - Fraction(str(rate))))
    return int(np.count_nonzero(bdtr(np.arange(negatives), negatives, rate) <= 1 - confidence)) - 1


def negatives_needed(rate: float, confidence: float | None) -> int:
    if confidence is None:
        return math.ceil(1 / Fraction(str(rate)) - 1)
    return math.ceil(math.log1p(-confidence) / math.log1p(-rate))


def threshold(scores: np.ndarray, rate: float, confidence: float | None) -> float:
    """Flag only the scores strictly above it."""
    above = exceedances(len(scores), rate, confidence)
    if above < 0:
        raise ValueError(f"{len(scores)} negatives are too few for a rate of {rate}")
    return float(np.sort(scores)[-1 - above])
