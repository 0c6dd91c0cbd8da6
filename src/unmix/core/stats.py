"""Estimates with 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

Z = 1.959964
RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    """A measured value, its 95% interval, and the number of observations behind it."""

    value: float
    low: float
    high: float
    n: int

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def __str__(self) -> str:
        return format(self)


def share(count: float, n: float) -> Estimate:
    """A proportion of independent trials, with Wilson's interval."""
    p, slack = count / n, Z**2 / n
    middle = (p + slack / 2) / (1 + slack)
    half = math.sqrt(max(p * (1 - p), 0) * slack + slack**2 / 4) / (1 + slack)
    return Estimate(p, min(p, max(0.0, middle - half)), max(p, min(1.0, middle + half)), round(n))


@dataclass(frozen=True)
class Ratio:
    """Σ top / Σ bottom, over observations that are independent only between clusters."""

    top: np.ndarray
    bottom: np.ndarray
    clusters: np.ndarray

    @classmethod
    def of(cls, top: ArrayLike, bottom: ArrayLike, clusters: ArrayLike) -> "Ratio":
        top = np.asarray(top, np.float64)
        return cls(top, np.broadcast_to(bottom, top.shape).astype(np.float64), np.asarray(clusters))

    @classmethod
    def pooled(cls, ratios: "Sequence[Ratio]", *, paired: bool) -> "Ratio":
        """All the observations together. Unless `paired`, no two ratios share a cluster."""
        clusters = [
            r.clusters if paired else np.char.add(f"{i}:", r.clusters.astype(str))
            for i, r in enumerate(ratios)
        ]
        columns = [r.top for r in ratios], [r.bottom for r in ratios], clusters
        return cls(*map(np.concatenate, columns))

    @property
    def value(self) -> float:
        return float(self.top.sum() / self.bottom.sum())

    def estimate(self) -> Estimate:
        """The ratio, with a percentile interval from resampling whole clusters."""
        labels = np.unique(self.clusters)
        return _interval(self.value, self.resample(labels, 0), len(self.top), len(labels))

    def accuracy(self) -> Estimate:
        """As `estimate`, for a weighted share of successes; never narrower than Wilson's.

        A bootstrap alone would claim certainty whenever every answer is right.
        """
        effective = float(self.bottom.sum() ** 2 / (self.bottom**2).sum())
        found, least = self.estimate(), share(self.value * effective, effective)
        return replace(
            found,
            low=max(0.0, min(found.low, least.low)),
            high=min(1.0, max(found.high, least.high)),
        )

    def minus(self, other: "Ratio", *, paired: bool) -> Estimate:
        """The difference. If `paired`, equal labels are one cluster, resampled together."""
        ours, theirs = np.unique(self.clusters), np.unique(other.clusters)
        if paired:
            ours = theirs = np.union1d(ours, theirs)
        draws = self.resample(ours, 0) - other.resample(theirs, 0 if paired else 1)
        n, clusters = min(len(self.top), len(other.top)), min(len(ours), len(theirs))
        return _interval(self.value - other.value, draws, n, clusters)

    def resample(self, labels: np.ndarray, seed: int) -> np.ndarray:
        """The ratio in bootstrap draws of the sorted cluster `labels`; equal seeds draw alike."""
        index, n = np.searchsorted(labels, self.clusters), len(labels)
        sums = np.stack([np.bincount(index, part, n) for part in (self.top, self.bottom)])
        random = np.random.default_rng(seed)
        parts = np.array_split(range(RESAMPLES), 1 + n * RESAMPLES // 2**18)
        top, bottom = np.hstack(
            [sums.take(random.integers(n, size=(len(part), n)), 1).sum(2) for part in parts]
        )
        return np.divide(top, bottom, out=np.full(RESAMPLES, np.nan), where=bottom != 0)


def auroc(scores: ArrayLike, positive: ArrayLike, clusters: ArrayLike) -> Estimate | None:
    """The chance that a positive outscores a negative, ties counting half. None without both.

    The variance is DeLong's, summed within clusters. The interval is Wilson's for a proportion
    with that variance, so it stays inside [0, 1] and has a width when the classes separate.
    """
    scores, positive = np.asarray(scores, np.float64), np.asarray(positive, bool)
    ups, downs = scores[positive], scores[~positive]
    if not len(ups) or not len(downs):
        return None

    def below(these: np.ndarray, others: np.ndarray) -> np.ndarray:
        others = np.sort(others)
        ranks = np.searchsorted(others, these, "left") + np.searchsorted(others, these, "right")
        return ranks / (2 * len(others))

    wins, losses = below(ups, downs), 1 - below(downs, ups)
    value, influence = float(wins.mean()), np.empty(len(scores))
    influence[positive], influence[~positive] = ((p - value) / len(p) for p in (wins, losses))
    sums = np.bincount(np.unique(np.asarray(clusters), return_inverse=True)[1], influence)
    variance, rarer = float(np.square(sums).sum()), min(len(ups), len(downs), len(sums))
    effective = min(2 * rarer, value * (1 - value) / variance) if variance else rarer
    return replace(share(value * effective, effective), n=len(scores))


def _interval(value: float, draws: np.ndarray, n: int, clusters: int) -> Estimate:
    """Percentiles are too narrow on few clusters, so stretch them by Student's t."""
    freedom = max(1, clusters - 1)
    stretch = stdtrit(freedom, 0.975) / Z * math.sqrt(clusters / freedom)
    low, high = value + stretch * (np.nanquantile(draws, [0.025, 0.975]) - value)
    return Estimate(value, min(value, float(low)), max(value, float(high)), n)
