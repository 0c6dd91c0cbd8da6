"""The latents that go with a concept: chosen on some texts, and measured on others."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from unmix.core.dictionary import Dictionary
from unmix.core.stats import Estimate
from unmix.inputs.model import Model
from unmix.inputs.pooling import Encoded, View

SHOWN = 5
# Some items, the concept's value on each, and their clusters.
Sample = tuple[Encoded, Tensor, np.ndarray]


@dataclass(frozen=True)
class Match:
    """`correlation` is signed so that it was positive on the texts that chose the latent."""

    latent: int
    against: bool
    correlation: Estimate


def matches(
    model: Model,
    dictionaries: Sequence[Dictionary],
    pooling: str,
    sides: Sequence[Sample],
    skip: int | None,
) -> list[list[Match]]:
    """For each dictionary, its latents that correlate most. `skip` is one of the first's."""
    (fit, target, _), (test, truth, clusters) = sides
    views = [View(dictionary.site, pooling, dictionary) for dictionary in dictionaries]
    target, sums = (
        target - target.mean(),
        [torch.zeros(3, d.width, dtype=torch.float64) for d in dictionaries],
    )
    with fit.reading(model, "Matching latents") as advance:
        for items, vectors in fit.pooled(model, views):
            for total, z in zip(sums, (part.cpu() for part in vectors), strict=True):
                total += torch.stack([z.sum(0), z.square().sum(0), target[items] @ z])
            advance(items)
    found: list[list[Match]] = []
    for view, (first, second, product) in zip(views, sums, strict=True):
        strength = (product / (second - first**2 / len(target)).clamp(min=1e-12).sqrt()) * (
            second > 0
        )
        if skip is not None and not found:
            strength[skip] = 0
        best = strength.abs().topk(min(SHOWN, len(strength))).indices
        z = test.read(model, view, lambda z, best=best: z.cpu()[:, best]) * strength[best].sign()  # type: ignore[misc]
        found.append(
            [
                Match(
                    int(latent),
                    bool(strength[latent] < 0),
                    correlation(column.numpy(), truth.numpy(), clusters),
                )
                for latent, column in zip(best, z.T, strict=True)
            ]
        )
    return found


def correlation(x: np.ndarray, y: np.ndarray, clusters: np.ndarray) -> Estimate:
    """Pearson's, with an interval from its influence function, summed within clusters."""
    if not (x.std() and y.std()):
        return Estimate(0.0, 0.0, 0.0, len(x))
    x, y = ((v - v.mean()) / v.std() for v in (x.astype(float), y.astype(float)))
    r = float(np.clip(np.mean(x * y), -0.999999, 0.999999))
    sums = np.bincount(np.unique(clusters, return_inverse=True)[1], x * y - r * (x**2 + y**2) / 2)
    half = stdtrit(max(1, len(sums) - 1), 0.975) * np.linalg.norm(sums) / len(x) / (1 - r**2)
    low, high = np.tanh(np.arctanh(r) + np.array([-half, half]))
    return Estimate(r, float(low), float(high), len(x))
