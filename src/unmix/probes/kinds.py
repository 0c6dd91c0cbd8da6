"""The kinds of probe. Each is made from the training features, and then fits any labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.probes.classifier import Classifier
from unmix.probes.logistic import Logistic


@dataclass(frozen=True)
class FitSettings:
    classes: int
    hidden: int = 256
    seed: int = 0


class Kind:
    """`strengths` are values of the `regulariser`, from the most restrictive to the least."""

    title: str
    regulariser: str | None = "L2"
    strengths: Sequence[float] = (1e4, 1e3, 100, 10, 1)

    def __init__(self, x: Tensor, settings: FitSettings) -> None:
        self.x, self.settings = x, settings

    def fit(self, y: Tensor, strengths: Sequence[float]) -> Iterator[Classifier]:
        raise NotImplementedError


class _Standardised(Kind):
    """Fits on features with mean 0 and variance 1 in the training data."""

    def __init__(self, x: Tensor, settings: FitSettings) -> None:
        self.mean = x.mean(0)
        x = x - self.mean
        squares = sum(part.square().sum(0) for part in x.split(1024))
        spread = torch.as_tensor(squares / len(x)).sqrt()
        # What varies by rounding alone must not be blown up into a feature.
        self.scale = spread.reciprocal().where(spread > 1e-5 * self.mean.abs(), 0)
        super().__init__(x.mul_(self.scale), settings)

    def folded(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The same affine map, for raw features."""
        weight = weight.detach() * self.scale
        return weight, bias.detach() - weight @ self.mean


class Linear(_Standardised):
    """Logistic regression (Alain and Bengio 2016)."""

    title = "linear"

    def __init__(self, x: Tensor, settings: FitSettings) -> None:
        super().__init__(x, settings)
        self.logistic = Logistic(self.x)

    def fit(self, y: Tensor, strengths: Sequence[float]) -> Iterator[Classifier]:
        found = None
        for l2 in strengths:
            found = self.logistic.fit(y, self.settings.classes, l2, found)
            yield Classifier(*self.folded(*found))


class Along(Kind):
    """A linear probe that sees only the coordinates `x @ read.T`."""

    def __init__(self, x: Tensor, settings: FitSettings, read: Tensor) -> None:
        self.read = read.to(x)
        self.inner = Linear(x @ self.read.T, settings)

    def fit(self, y: Tensor, strengths: Sequence[float]) -> Iterator[Classifier]:
        return (replace(one, weight=one.weight @ self.read) for one in self.inner.fit(y, strengths))


class MLP(_Standardised):
    """One hidden ReLU layer. Adam runs a fixed schedule, so a control gets what the task gets."""

    title = "MLP"
    strengths = (100, 10, 1)
    EPOCHS, LEAST_STEPS, RATE = 5, 300, 3e-3

    def fit(self, y: Tensor, strengths: Sequence[float]) -> Iterator[Classifier]:
        return (self._train(y, l2) for l2 in strengths)

    @torch.enable_grad()
    def _train(self, y: Tensor, l2: float) -> Classifier:
        (n, width), hidden, classes = self.x.shape, self.settings.hidden, self.settings.classes
        chance = torch.Generator().manual_seed(self.settings.seed)
        weights = [
            (torch.randn(rows, columns, generator=chance) / (3 * columns) ** 0.5).to(self.x)
            for rows, columns in ((hidden, width), (classes, hidden))
        ]
        biases = [self.x.new_zeros(len(weight)) for weight in weights]
        for tensor in (*weights, *biases):
            tensor.requires_grad_()
        network = Classifier(weights[1], biases[1], weights[0], biases[0])
        groups: list[dict[str, Any]] = [
            {"params": weights, "weight_decay": l2 / n},
            {"params": biases},
        ]
        optimiser = torch.optim.Adam(groups, self.RATE, fused=True)
        size = min(512, max(64, n // 64), n)
        steps = max(self.LEAST_STEPS, self.EPOCHS * (n // size))
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
        for step in range(steps):
            if step % (n // size) == 0:
                batches = iter(torch.randperm(n, generator=chance).to(y.device).split(size))
            batch = next(batches)
            F.cross_entropy(network(self.x.index_select(0, batch)), y[batch]).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        return Classifier(
            weights[1].detach(), biases[1].detach(), *self.folded(weights[0], biases[0])
        )


class MassMean(Kind):
    """The nearest class mean: for two, μ₊ − μ₋ cut at its midpoint (Marks and Tegmark 2023).

    Scores are divided by the variance within classes along that line, which makes them log-odds.
    """

    title = "mass-mean"
    regulariser, strengths = None, (0,)

    def fit(self, y: Tensor, strengths: Sequence[float]) -> Iterator[Classifier]:
        means, present = _class_means(self.x, y, self.settings.classes)
        centre = means[present].mean(0)
        gaps = (means - centre) * present[:, None]
        within = (self.x @ gaps.T - (means @ gaps.T)[y]).square().mean(0).sum()
        total = gaps.square().sum()
        weight = gaps * total / (within + 1e-6 * total**2 + 1e-30)
        yield Classifier(weight, _midpoints(weight, means + centre, present))


class Whitened(_Standardised):
    """Σ⁻¹(μ₊ − μ₋), for the covariance Σ within classes: linear discriminant analysis."""

    title = "whitened mass-mean"

    def fit(self, y: Tensor, strengths: Sequence[float]) -> Iterator[Classifier]:
        means, present = _class_means(self.x, y, self.settings.classes)
        scatter = self.x.T @ self.x - means.T @ (means * y.bincount(minlength=len(means))[:, None])
        variances, axes = (part.to(means) for part in torch.linalg.eigh(scatter.cpu()))
        for l2 in strengths:
            weight = (means @ axes * len(y) / (variances.clamp(min=0) + l2)) @ axes.T
            yield Classifier(*self.folded(weight, _midpoints(weight, means, present)))


class Sparse(Kind):
    """Logistic regression on the k latents whose means differ most by class (Gurnee et al. 2023).

    The classes take turns to choose, each by its gap from the rest.
    """

    title = "sparse"
    regulariser, strengths = "Latents", (1, 4, 16, 64, 256)

    def fit(self, y: Tensor, strengths: Sequence[float]) -> Iterator[Classifier]:
        means, present = _class_means(self.x, y, self.settings.classes)
        rest = (means.sum(0) - means) / (present.sum() - 1).clamp(min=1)
        ranked = (means - rest)[present].abs().argsort(dim=1, descending=True, stable=True)
        turns = list(dict.fromkeys(ranked[:, : int(max(strengths))].T.flatten().tolist()))
        for k in strengths:
            columns = torch.tensor(turns[: int(k)], device=y.device)
            (fitted,) = Linear(self.x[:, columns], self.settings).fit(y, [1])
            yield replace(fitted, columns=columns)


KINDS: dict[str, type[Kind]] = {
    "linear": Linear,
    "mlp": MLP,
    "mass-mean": MassMean,
    "whitened": Whitened,
    "sparse": Sparse,
}


def _class_means(x: Tensor, y: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """[class, n], and which classes occur."""
    counts = y.bincount(minlength=classes)
    starts = counts.cumsum(0) - counts
    return F.embedding_bag(y.argsort(stable=True), x, starts, mode="mean"), counts > 0


def _midpoints(weight: Tensor, points: Tensor, present: Tensor) -> Tensor:
    return (-(weight * points).sum(1) / 2).where(present, -1e30)
