"""Do two recipes differ at equal L0? docs/compare.md gives the method."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np

from unmix.core.stats import Estimate
from unmix.evals.points import Draws, Measured
from unmix.evals.scores import MIN_CLUSTERS

UNDECIDED = "cannot tell apart"
NEEDS_SEEDS = "needs --seeds"
STEEPEST = 0.5  # FVU is taken to fall no faster than L0 to this power


@dataclass(frozen=True)
class Difference:
    """`first` minus `second` at one target L0, or averaged over all of them if `l0` is None."""

    setting: str
    measure: str
    first: str
    second: str
    l0: int | None
    difference: Estimate
    verdict: str


def differences(draws: Draws, measure: str) -> Iterator[Difference]:
    """Between each pair of recipes in each setting. Runs that missed their L0 take no part."""
    settings: dict[str, dict[str, dict[int | None, list[Measured]]]] = {}
    for one in draws.values:
        p, enough = one.point, draws.clusters[one] >= (2 if measure == "fvu" else MIN_CLUSTERS)
        if p.role == "recipe" and enough and not one.missed_l0:
            settings.setdefault(p.setting, {}).setdefault(p.recipe, defaultdict(list))[p.l0].append(
                one
            )
    for setting, recipes in settings.items():
        spread = draws.seed_spread(setting)
        for first, second in combinations(recipes, 2):
            l0s = [l0 for l0 in recipes[first] if l0 in recipes[second]]
            for l0, among in [(None, l0s), *((l0, [l0]) for l0 in l0s)] if l0s else []:
                weights = {
                    one: sign / len(among) / len(recipes[recipe][level])
                    for sign, recipe in ((1, first), (-1, second))
                    for level in among
                    for one in recipes[recipe][level]
                }
                found = _contrast(weights, draws, spread, len(recipes), measure)
                verdict = UNDECIDED
                if found.low > 0 or found.high < 0:
                    better = first if (found.value > 0) != (measure == "fvu") else second
                    verdict = f"{better} is better" if spread[1] else NEEDS_SEEDS
                yield Difference(setting, measure, first, second, l0, found, verdict)


def _contrast(
    weights: dict[Measured, float],
    draws: Draws,
    spread: tuple[float, int],
    recipes: int,
    measure: str,
) -> Estimate:
    """Σ weight · value, with the wider of the intervals from resampling and from seeds."""
    value = sum(weight * draws.values[one] for one, weight in weights.items())
    resampled = float(np.sum([w * draws.draws[one] for one, w in weights.items()], 0).std())
    half = _tukey(recipes, min(min(draws.clusters[one] for one in weights) - 1, 60)) * resampled
    deviation, freedom = spread
    if freedom:
        half = max(half, _tukey(recipes, freedom) * deviation * math.hypot(*weights.values()))
    if measure == "fvu":  # what the small misses of the target L0 could account for
        half += STEEPEST * abs(
            sum(
                weight * draws.values[one] * math.log(one.heldout.l0.value / (one.point.l0 or 1))
                for one, weight in weights.items()
            )
        )
    return Estimate(value, value - half, value + half, len(weights))


@cache
def _tukey(groups: int, freedom: int) -> float:
    """Standard errors for 95% intervals that hold for every pair among the groups at once."""
    from scipy.stats import studentized_range

    return float(studentized_range.ppf(0.95, groups, freedom)) / math.sqrt(2)
