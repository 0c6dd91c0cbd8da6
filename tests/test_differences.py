"""The comparison's verdicts, on simulated runs whose truth is known."""

from types import SimpleNamespace

import numpy as np
import pytest

from unmix.core.stats import Estimate, Ratio
from unmix.evals.differences import NEEDS_SEEDS, UNDECIDED, differences
from unmix.evals.points import Draws, Measured, Point
from unmix.evals.sanity import checks


def run(ratio, recipe="a", *, role="recipe", width=64, tokens=1000, l0=32.0, missed=False):
    point = Point("", role, recipe, "site", 8, width, tokens, 32, None, 0)
    heldout = SimpleNamespace(
        l0=Estimate(l0, l0, l0, 1), folds=list(zip(ratio.top, ratio.bottom, strict=True))
    )
    return Measured(point, heldout, None, missed, None, SimpleNamespace(ratio=lambda _: ratio))


def answers(random, accuracy, n=100):
    return Ratio.of(random.random(n) < accuracy, 1, range(n))


def verdicts(runs, measure="sort_random"):
    return [d.verdict for d in differences(Draws(runs, measure), measure) if d.l0 is None]


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("unmix.core.stats.RESAMPLES", 200)


@pytest.mark.parametrize("spread", [0, 0.15])
def test_equal_recipes_are_rarely_told_apart_however_seeds_spread(spread):
    random, alarms = np.random.default_rng(0), 0
    for _ in range(200):
        runs = [run(answers(random, random.normal(0.6, spread)), r) for r in "aabbccdd"]
        alarms += set(verdicts(runs)) != {UNDECIDED}
    assert alarms <= 16  # 5% of 200, and two standard errors


def test_a_real_difference_is_found_but_not_from_one_seed():
    random = np.random.default_rng(0)
    runs = [run(answers(random, p, 1000), r) for r, p in [("a", 0.7), ("b", 0.85)] * 3]
    assert verdicts(runs) == ["b is better"] and verdicts(runs[:2]) == [NEEDS_SEEDS]


def test_fvu_is_paired_and_an_unequal_l0_earns_nothing():
    errors = np.random.default_rng(0).uniform(0.1, 0.3, 32)

    def runs(**changes):
        ratios = [Ratio.of(errors * factor, 1, range(32)) for factor in (1, 0.99)]
        return [one for _ in range(2) for one in (run(ratios[0]), run(ratios[1], "b", **changes))]

    assert verdicts(runs(), "fvu") == ["b is better"]
    assert verdicts(runs(l0=34), "fvu") == [UNDECIDED]
    assert verdicts(runs(l0=50, missed=True), "fvu") == []


def sanity(accuracies, random, seeds=2):
    roles = ["snapshot"] * (len(accuracies) - 1) + ["sanity"]
    runs = [run(answers(random, 0.7, 500)) for _ in range(seeds)] + [
        run(answers(random, p, 500), role=role, tokens=3**i)
        for i, (p, role) in enumerate(zip(accuracies, roles, strict=True))
    ]
    return next(checks(runs, Draws(runs, "sort_random"), "sort_random"))


def test_sanity_checks_pass_fail_or_cannot_say():
    random, rising = np.random.default_rng(0), [0.5, 0.6, 0.7, 0.8, 0.9]
    assert (found := sanity(rising, random)).verdict == "pass" and found.correlation.value == 1
    assert sanity(rising[::-1], random).verdict == "fail"
    assert sanity(rising, random, seeds=1).verdict == NEEDS_SEEDS
    assert sanity(rising[:3], random).verdict == "inconclusive"
    alarms = sum(sanity([0.7] * 5, random).verdict != "inconclusive" for _ in range(200))
    assert alarms <= 16  # 5% of 200, and two standard errors
