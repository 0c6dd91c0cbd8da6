"""Whether a cloud of points in a plane comes apart into lines (Engels et al. 2024)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from unmix.core.stats import Estimate, Z

EPSILON = 0.1
AXES = 5  # principal axes, of which each two in a row make a plane
THIN = 0.05  # of the first axis's spread. The indices ignore scale, so thinner axes are left out.


def _along(points: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """[angle, point]: the coordinates along each direction, standardised."""
    found = np.stack([np.cos(angles), np.sin(angles)], 1) @ (points - points.mean(0)).T
    spread = found.std(1, keepdims=True)
    return np.divide(found, spread, out=np.zeros_like(found), where=spread > 1e-6 * spread.max())


def separability(points: np.ndarray, angles: int = 30) -> float:
    """The least mutual information, in bits, between the two coordinates of any rotation.

    It is 0 for independent parts. Histograms bias it upwards, the more the fewer the points.
    """
    bins, turns = (
        int(np.clip((len(points) / 8) ** 0.5, 4, 40)),
        np.arange(angles) * np.pi / 2 / angles,
    )
    x, y = (
        ((_along(points, t) + 3) * bins / 6).clip(0, bins - 1).astype(int)
        for t in (turns, turns + np.pi / 2)
    )
    cells = (np.arange(angles)[:, None] * bins + x) * bins + y
    joint = np.bincount(cells.ravel(), minlength=angles * bins**2).reshape(-1, bins, bins) / len(
        points
    )
    apart = joint.sum(1, keepdims=True) * joint.sum(2, keepdims=True)
    ratio = np.divide(joint, apart, out=np.ones_like(joint), where=joint > 0)
    return float((joint * np.log2(ratio)).sum((1, 2)).min())


def mixture(points: np.ndarray, angles: int = 60) -> float:
    """The most points that a band |v·f + c| < ε · rms(v·f + c) can hold, as a share.

    It is high if the cloud is partly a line. The best c is found exactly: for standardised
    coordinates, a band centred on m reaches ε√(1 + m²) each way, and may start at any point.
    """
    best = 0
    for starts in np.sort(_along(points, np.arange(angles) * np.pi / angles)):
        centres = (starts + EPSILON * np.sqrt(starts**2 + 1 - EPSILON**2)) / (1 - EPSILON**2)
        best = max(best, (starts.searchsorted(2 * centres - starts) - np.arange(len(starts))).max())
    return best / len(points)


def irreducibility(points: np.ndarray) -> float:
    return separability(points) * (1 - mixture(points))


def principal(points: np.ndarray, most: int = AXES) -> tuple[np.ndarray, np.ndarray]:
    """The points' coordinates on their first principal axes, and those axes [axis, n]."""
    left, sizes, axes = np.linalg.svd(points - points.mean(0), full_matrices=False)
    count = min(most, int((sizes > THIN * sizes[0]).sum()))
    return left[:, :count] * sizes[:count], axes[:count]


@dataclass(frozen=True)
class Indices:
    """High separability with a low mixture index suggests a feature that is no sum of lines."""

    separability: Estimate
    mixture: Estimate
    null_separability: float
    null_mixture: float

    @property
    def own(self) -> float:
        return self.separability.value * (1 - self.mixture.value)

    @property
    def score(self) -> float:
        return self.own - self.null_separability * (1 - self.null_mixture)

    @classmethod
    def of(
        cls, points: np.ndarray, clusters: np.ndarray, nulls: Iterable[np.ndarray], seed: int
    ) -> "Indices":
        """The intervals come from the spread between random halves of the clusters."""
        chance, names = np.random.default_rng(seed), np.unique(clusters)
        halves = [points[np.isin(clusters, chance.permutation(names)[::2])] for _ in range(20)]
        found, nulls = [], list(nulls)
        for index, most in ((separability, np.inf), (mixture, 1.0)):
            value, half = index(points), Z * float(np.std([index(some) for some in halves], ddof=1))
            found.append(
                Estimate(value, max(0.0, value - half), min(most, value + half), len(points))
            )
        chance_levels = (
            float(np.mean([index(null) for null in nulls])) for index in (separability, mixture)
        )
        return cls(found[0], found[1], *chance_levels)


@dataclass(frozen=True)
class Plane:
    """Points on the principal axes `first` and the next, counted from 1, with a label each."""

    first: int
    indices: Indices
    points: list[list[float]]
    labels: list[str]

    @property
    def axes(self) -> str:
        return f"{self.first} and {self.first + 1}"
