import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from unmix.core.stats import Ratio, auroc, share


def test_wilson_known_answers():
    assert (share(50, 100).low, share(50, 100).high) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert (share(0, 10).low, share(0, 10).high) == pytest.approx((0, 0.2775), abs=1e-4)


def test_ratio_is_of_sums_not_a_mean_of_ratios():
    assert Ratio.of([1, 1], [1, 99], [0, 1]).value == 0.02


def test_copies_within_a_cluster_do_not_narrow_the_interval():
    right = np.repeat(np.random.default_rng(0).random(50) < 0.5, 20)
    clustered = Ratio.of(right, 1, np.repeat(range(50), 20)).estimate()
    naive = Ratio.of(right, 1, range(1000)).estimate()
    assert clustered.high - clustered.low == pytest.approx(0.29, abs=0.03)
    assert naive.high - naive.low == pytest.approx(0.062, abs=0.01)


def test_intervals_on_few_clusters_still_cover(monkeypatch):
    monkeypatch.setattr("unmix.core.stats.RESAMPLES", 200)
    samples = np.random.default_rng(0).normal(size=(300, 4))
    found = [Ratio.of(sample, 1, range(4)).estimate() for sample in samples]
    assert 0.9 < np.mean([e.low < 0 < e.high for e in found]) < 0.99


def test_all_right_is_not_certainty():
    assert Ratio.of([1] * 10, 1, range(10)).accuracy().low == pytest.approx(0.7225, abs=1e-4)


def test_pairing_removes_what_clusters_share():
    base = np.random.default_rng(0).random(40)
    ours, theirs = (Ratio.of(values, 1, range(40)) for values in (base + 0.02, base))
    assert ours.minus(theirs, paired=True).low == pytest.approx(0.02)
    assert ours.minus(theirs, paired=False).low < 0


def test_auroc_equals_scikit_learns_and_its_interval_covers():
    chance, covered = np.random.default_rng(0), 0
    positive, truth = np.arange(120) < 40, norm.cdf(1.5 / 2**0.5)
    for _ in range(400):
        scores = chance.normal(size=120) + 1.5 * positive
        found = auroc(scores.repeat(3), positive.repeat(3), np.arange(120).repeat(3))
        covered += found.low <= truth <= found.high
    assert 0.93 <= covered / 400 <= 0.995
    tied = scores.round()
    assert auroc(tied, positive, range(120)).value == pytest.approx(roc_auc_score(positive, tied))
    assert auroc(positive, positive, range(120)).low < 1
    assert auroc(scores, positive & False, range(120)) is None
