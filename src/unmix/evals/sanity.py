"""Does a score behave as a measure of quality should? (Anthropic, Circuits Updates, August 2024)"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from unmix.core.stats import Estimate
from unmix.evals.differences import NEEDS_SEEDS
from unmix.evals.points import Draws, Measured
from unmix.evals.scores import MIN_CLUSTERS

CHECKS = {
    "steps": "Rises with training steps",
    "width": "Rises with width",
    "loss": "Rises as evaluation loss falls",
}
FEWEST = 4  # dictionaries for a rank correlation


@dataclass(frozen=True)
class Check:
    """Spearman's correlation, signed so that the expected one is positive."""

    check: str
    score: str
    correlation: Estimate | None
    verdict: str


def series(measured: Sequence[Measured]) -> dict[str, dict[Measured, float]]:
    """For each check, the L1 dictionaries at the fixed coefficient, by rising x."""
    snapshots = [one for one in measured if one.point.role == "snapshot"]
    final = [one for one in measured if one.point.role == "sanity"]
    last = [one for one in final if snapshots and one.point.width == snapshots[0].point.width]
    found: dict[str, dict[Measured, float]] = {
        "steps": {one: one.point.tokens for one in snapshots + last},
        "width": {one: one.point.width for one in final},
        "loss": {one: one.loss.value for one in snapshots + final if one.loss},
    }
    return {check: dict(sorted(x.items(), key=lambda pair: pair[1])) for check, x in found.items()}


def checks(measured: Sequence[Measured], draws: Draws, score: str) -> Iterator[Check]:
    deviation, freedom = draws.seed_spread(measured[0].point.setting)
    for check, along in series(measured).items():
        scored = [one for one in along if draws.clusters.get(one, 0) >= MIN_CLUSTERS]
        if len(scored) < FEWEST:
            if along:
                yield Check(check, score, None, "inconclusive")
            continue
        x = np.array([along[one] for one in scored]) * (-1 if check == "loss" else 1)
        values = np.array([draws.values[one] for one in scored])
        noise = np.transpose([draws.draws[one] for one in scored]) - values
        # Where seeds spread more widely than resampling does, add the rest.
        extra = np.sqrt(np.maximum(deviation**2 - noise.var(0), 0))
        noise += extra * np.random.default_rng(0).normal(size=noise.shape)
        value = float(_spearman(x, values[None])[0])
        low, high = np.quantile(_spearman(x, values + noise), [0.025, 0.975]).tolist()
        found = Estimate(value, min(low, value), max(high, value), len(scored))
        verdict = "inconclusive"
        if found.low > 0 or found.high < 0:
            verdict = NEEDS_SEEDS if not freedom else "pass" if value > 0 else "fail"
        yield Check(check, score, found, verdict)


def _spearman(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    from scipy.stats import rankdata

    a, b = (rankdata(values, axis=-1) - (len(x) + 1) / 2 for values in (x, rows))
    return (b @ a / np.maximum(np.linalg.norm(a) * np.linalg.norm(b, axis=1), 1e-9)).round(9)
