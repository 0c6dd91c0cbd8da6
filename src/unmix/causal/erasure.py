"""LEACE (Belrose et al. 2023), and random erasures to set beside it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from sklearn.covariance import ledoit_wolf_shrinkage
from torch import Tensor

from unmix.causal.subspace import orthonormal
from unmix.core.direction import Direction
from unmix.core.edits import Erase
from unmix.core.errors import UnmixError
from unmix.core.site import Site


class Erasers:
    """Erasures fitted to the activations x [example, n] at a site.

    With fewer examples than dimensions, the plain covariance would whiten new activations into
    noise. So its correlations are shrunk, by the amount of Ledoit and Wolf.
    """

    def __init__(self, x: Tensor, site: Site) -> None:
        self.site, self.mean = site, (x := x.detach().cpu().double()).mean(0)
        self.x = x = x - self.mean
        covariance = x.T @ x / len(x)
        if not (varying := covariance.diag() > 1e-12 * covariance.diag().max()).any():
            raise UnmixError(f"The activations at {site} are all the same: nothing can be erased.")
        scaled = (x / covariance.diag().sqrt())[:, varying].float().numpy()
        shrinkage = float(ledoit_wolf_shrinkage(scaled, assume_centered=True))
        variances, axes = torch.linalg.eigh(covariance.lerp(covariance.diag().diag(), shrinkage))
        kept = variances > 1e-10 * variances[-1]
        self.spreads, self.axes = variances[kept].sqrt(), axes[:, kept]

    def leace(self, labels: Sequence[Any]) -> Erase:
        """The least change after which every class has the same mean."""
        classes = torch.from_numpy(np.unique(np.asarray(labels), return_inverse=True)[1])
        if len(classes) != len(self.x) or not classes.any():
            raise UnmixError("LEACE needs one label for each activation, and two classes or more.")
        gaps = F.one_hot(classes).T.double()[1:] @ self.x
        return self._oblique(orthonormal(self._whitened(gaps)).double(), "LEACE")

    def flattening(self, direction: Direction) -> Erase:
        """Sets the component along a direction to its mean, and changes nothing across it."""
        basis = orthonormal(direction.write.cpu())
        return Erase(replace(direction, read=basis, write=basis, offset=-basis @ self.mean.float()))

    def like(self, erase: Erase, x: Tensor, chance: torch.Generator) -> Erase:
        """A random erasure of equal rank that spares this one's direction, and that removes as
        much variance from x as it does, or else as nearly as it can."""
        own = orthonormal(self._whitened(erase.direction.write.double())).double()
        noise = torch.randn(own.shape, generator=chance, dtype=own.dtype)
        wanted, logs = removed(erase, x), self.spreads.log()

        def tilted(power: float) -> Erase:  # towards the wide axes, or towards the narrow ones
            drawn = noise * (power * logs).softmax(0).sqrt()
            drawn = drawn - drawn @ own.T @ own
            return self._oblique(torch.linalg.qr(drawn.T)[0].T, "a random erasure")

        def excess(power: float) -> float:
            return removed(tilted(power), x) - wanted

        powers = np.linspace(-8, 16, 13)
        excesses = np.array([excess(power) for power in powers])
        if not len(crossed := np.flatnonzero(excesses[:-1] * excesses[1:] < 0)):
            return tilted(powers[np.abs(excesses).argmin()])
        first = crossed[np.abs(powers[crossed]).argmin()]
        return tilted(brentq(excess, *powers[first : first + 2], xtol=1e-3))

    def _whitened(self, vectors: Tensor) -> Tensor:
        return vectors @ self.axes / self.spreads

    def _oblique(self, basis: Tensor, origin: str) -> Erase:
        """Removes a subspace that is orthonormal after whitening."""
        read, write = (basis / self.spreads) @ self.axes.T, (basis * self.spreads) @ self.axes.T
        return Erase(
            Direction(self.site, read.float(), write.float(), (-read @ self.mean).float(), origin)
        )


def removed(erase: Erase, x: Tensor) -> float:
    """The mean squared change to activations x [example, n]."""
    coordinates, write = erase.direction(x), erase.direction.write.to(x)
    return float((coordinates @ (write @ write.T) * coordinates).sum(1).mean())


def leace(activations: Tensor, labels: Sequence[Any], site: str | Site) -> Erase:
    """An edit after which no linear probe beats a constant on these activations [example, n]."""
    if activations.ndim != 2:
        raise UnmixError(f"LEACE takes activations [example, n], not {list(activations.shape)}.")
    return Erasers(activations, Site.parse(site)).leace(labels)
