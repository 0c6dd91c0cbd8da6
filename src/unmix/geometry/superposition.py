"""The toy model of superposition (Elhage et al. 2022): x′ = ReLU(WᵀWx + b), many at once."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import torch
from torch import Tensor

from unmix.core.display import track
from unmix.core.errors import UnmixError
from unmix.core.hardware import require_memory
from unmix.core.stats import Estimate, Z

RATE = 0.02  # at the start; it falls in a line to zero
TESTED = 2**15  # samples that choose the best start, and as many that measure it


@dataclass(frozen=True)
class World:
    """For each model, features that are 0, or with probability `density` uniform on [0, 1].

    The features of a `correlated` set are active together; of an `anticorrelated` set, never.
    """

    density: Tensor  # [model]
    importance: Tensor  # [model, feature]
    correlated: Sequence[Sequence[int]] = ()
    anticorrelated: Sequence[Sequence[int]] = ()

    def __post_init__(self) -> None:
        named, n = (
            [i for one in (*self.correlated, *self.anticorrelated) for i in one],
            self.features,
        )
        if len(set(named)) < len(named) or not all(0 <= i < n for i in named):
            raise UnmixError(f"Sets take features from 0 to {n - 1}, each in one set at most.")

    @property
    def features(self) -> int:
        return self.importance.shape[1]

    def loss_alone(self, dimensions: int) -> Tensor:
        """Each model's least loss without superposition: what PCA leaves. With independent
        features, those that matter most get an axis each, and the others none."""
        density = self.density[:, None].repeat(1, self.features)
        for members in self.anticorrelated:
            density[:, list(members)] = density[:, list(members)].clamp(max=1 / len(members))
        apart = density[:, :, None] * density[:, None]
        together = apart.clone()
        for sets, linked in ((self.correlated, 1), (self.anticorrelated, 0)):
            for i, j in (pair for members in sets for pair in permutations(members, 2)):
                together[:, i, j] = linked * density[:, i]
        covariance, scale = (together - apart) / 4, self.importance.sqrt()
        covariance.diagonal(0, 1, 2).copy_(dropped_loss(density))
        weighted = (scale[:, :, None] * covariance * scale[:, None]).cpu()
        return torch.linalg.eigvalsh(weighted)[:, :-dimensions].sum(1)

    def sample(self, count: int, chance: torch.Generator) -> Tensor:
        """[model, feature, sample]. All the models share their random numbers."""
        gates, values = torch.rand(2, self.features, count, generator=chance)
        for members in self.correlated:
            gates[list(members)] = gates[members[0]].clone()
        for members in self.anticorrelated:  # each takes its own slice of one draw
            turns = gates[members[0]] - torch.arange(len(members))[:, None] / len(members)
            gates[list(members)] = turns.where((turns >= 0) & (turns < 1 / len(members)), 1)
        return values.to(self.density) * (gates.to(self.density) < self.density[:, None, None])


@dataclass(frozen=True)
class Toys:
    """`weight` is [model, dimension, feature] and `bias` [model, feature]."""

    weight: Tensor
    bias: Tensor
    relu: bool = True

    def losses(self, x: Tensor, importance: Tensor) -> Tensor:
        """Σ importance · (x − x′)², as [model, sample]."""
        again = torch.baddbmm(self.bias[..., None], self.weight.mT, self.weight @ x)
        errors = (again.relu() if self.relu else again) - x
        return (importance[:, None] @ errors.square())[:, 0]

    @classmethod
    def train(
        cls,
        world: World,
        dimensions: int,
        *,
        relu: bool = True,
        steps: int = 2000,
        batch: int = 512,
        starts: int = 8,
        seed: int = 0,
    ) -> "Toys":
        """Every start of every model in one batch, and then each model's best start."""
        chance, count, n = torch.Generator().manual_seed(seed), len(world.density), world.features
        size = 32 * starts * count * n * (batch + dimensions)
        require_memory(size, world.density.device, "These toy models", "Train fewer, or smaller.")
        many = replace(
            world,
            density=world.density.repeat(starts),
            importance=world.importance.repeat(starts, 1),
        )
        noise = torch.randn(starts * count, dimensions, n, generator=chance)
        weight = (noise * math.sqrt(2 / (n + dimensions))).to(world.density).requires_grad_()
        toys = cls(weight, torch.zeros_like(many.importance, requires_grad=True), relu)
        # Rare features have small gradients, which the usual ε would damp.
        optimiser = torch.optim.Adam([toys.weight, toys.bias], RATE, eps=1e-12, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
        with torch.enable_grad():
            for _ in track(range(steps), "Training", steps):
                (toys.losses(many.sample(batch, chance), many.importance).sum() / batch).backward()
                optimiser.step()
                optimiser.zero_grad()
                schedule.step()
        losses = toys._moments(many, chance, batch)[0].view(starts, count)
        best = losses.argmin(0) * count + torch.arange(count, device=losses.device)
        return cls(toys.weight.detach()[best], toys.bias.detach()[best], relu)

    def loss(self, world: World, seed: int) -> list[Estimate]:
        """On fresh samples."""
        means, squares = self._moments(world, torch.Generator().manual_seed(~seed), 512)
        halves = Z * ((squares - means**2).clamp(min=0) / TESTED).sqrt()
        return [
            Estimate(m, m - h, m + h, TESTED)
            for m, h in zip(means.tolist(), halves.tolist(), strict=True)
        ]

    @torch.no_grad()
    def _moments(self, world: World, chance: torch.Generator, batch: int) -> Tensor:
        """Each model's mean loss, and mean squared loss."""
        parts = (
            self.losses(world.sample(batch, chance), world.importance)
            for _ in range(TESTED // batch)
        )
        return torch.stack([torch.stack([p.mean(1), p.square().mean(1)]) for p in parts]).mean(0)


def dimensionality(weight: Tensor) -> Tensor:
    """The share of a dimension that each feature has to itself: |Wᵢ|² / Σⱼ (Ŵᵢ·Wⱼ)²."""
    overlaps = weight.mT @ weight
    return overlaps.diagonal(dim1=-2, dim2=-1).square() / overlaps.square().sum(-1).clamp(min=1e-30)


def dropped_loss(density: Tensor) -> Tensor:
    """The least loss on a feature that has no dimension: its variance."""
    return density / 3 - density**2 / 4


def best_phase(density: Tensor, importance: Tensor) -> Tensor:
    """Of two features in one dimension, whether theory has the second dropped (0), given the
    dimension (1), or sharing it (2). Opposite directions err by the smaller value if both fire."""
    dropped = dropped_loss(density)
    return torch.stack([importance * dropped, dropped, (1 + importance) * density**2 / 6]).argmin(0)


def phase(weight: Tensor) -> Tensor:
    """The same, for trained weights [model, 1, 2]."""
    first, second = (weight[:, 0].abs() > 0.5 * weight[:, 0].abs().amax(1, keepdim=True)).T
    return second.long() + (first & second)


def triangle() -> Tensor:
    """Three features 120° apart, as W."""
    angles = torch.arange(3, dtype=torch.float64) * 2 * math.pi / 3
    return torch.stack([angles.cos(), angles.sin()])


def exact_loss(weight: Tensor, density: float, relu: bool) -> float:
    """Expected over all the states of features that are each 1 with probability `density`."""
    states = torch.tensor([*itertools.product([0.0, 1.0], repeat=weight.shape[1])]).to(weight)
    chances = (density * states + (1 - density) * (1 - states)).prod(1)
    toy, ones = Toys(weight[None], torch.zeros_like(weight[:1]), relu), torch.ones_like(weight[:1])
    return float(toy.losses(states.T[None], ones)[0] @ chances)
