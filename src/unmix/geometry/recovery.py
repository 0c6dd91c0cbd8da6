"""Activations made of known features, and how much of them a dictionary recovers."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import brentq, linear_sum_assignment
from torch import Tensor

from unmix.core.dictionary import Dictionary
from unmix.core.display import progress
from unmix.core.errors import UnmixError
from unmix.core.stats import Estimate, Ratio
from unmix.inputs.stream import Frame
from unmix.training.engine import Trainer
from unmix.training.recipe import Recipe
from unmix.training.settings import Settings

FAMILY = 8  # features that are correlated, or a parent and its children


@dataclass(frozen=True)
class Planted:
    """h = Σ aᵢ dᵢ, for unit `directions` d. Feature i fires with probability `chances[i]`.

    In a family, the chances come from normal variables with this `correlation`. In a `hierarchy`,
    a family's first feature is a parent, and the others' chances are for when it fires.
    """

    directions: Tensor
    chances: Tensor
    correlation: float = 0.0
    hierarchy: bool = False
    sizes: tuple[float, float] = (0.5, 1.5)  # a is uniform between them

    @classmethod
    def of(
        cls,
        features: int,
        dimensions: int,
        active: float,
        power: float,
        correlation: float,
        hierarchy: bool,
        seed: int,
    ) -> "Planted":
        """Frequencies fall as rank to the −`power`, with `active` features firing on average."""
        noise = torch.randn(features, dimensions, generator=torch.Generator().manual_seed(seed))
        shares = torch.arange(1, features + 1.0) ** -power
        parents = torch.arange(features) % FAMILY == 0

        def chances(scale: float) -> Tensor:
            own = (scale * shares).clamp(max=0.5)
            return own.where(parents, 2 / (FAMILY - 1)) if hierarchy else own

        def excess(log_scale: float) -> float:
            own = chances(np.exp(log_scale))
            given = (
                own[parents].repeat_interleave(FAMILY)[:features].where(~parents, 1)
                if hierarchy
                else 1
            )
            return float((own * given).sum()) - active

        if excess(60) < 0:
            raise UnmixError(
                f"{features:,} features cannot have {active:g} active. Lower --active."
            )
        return cls(
            F.normalize(noise), chances(np.exp(brentq(excess, -40, 60))), correlation, hierarchy
        )

    def sample(self, count: int, chance: torch.Generator) -> Tensor:
        """The features' values [sample, feature]."""
        features = len(self.chances)
        family = torch.arange(features) // FAMILY
        if self.correlation:
            shared = torch.randn(count, int(family[-1]) + 1, generator=chance)[:, family]
            own = torch.randn(count, features, generator=chance)
            mixed = own * (1 - self.correlation) ** 0.5 + shared * self.correlation**0.5
            fires = mixed < torch.special.ndtri(self.chances)
        else:
            fires = torch.rand(count, features, generator=chance) < self.chances
        if self.hierarchy:
            fires &= fires[:, family * FAMILY]
        sizes = torch.empty(int(fires.sum())).uniform_(*self.sizes, generator=chance)
        return torch.zeros(count, features).masked_scatter_(fires, sizes)

    def activations(self, count: int, chance: torch.Generator) -> Tensor:
        size = max(1, 2**21 // len(self.chances))
        parts = (self.sample(min(size, count - i), chance) for i in range(0, count, size))
        return torch.cat([values @ self.directions for values in parts])


def trained(
    recipe: type[Recipe], h: Tensor, width: int, l0: int, tokens: int, seed: int, name: str
) -> Dictionary:
    """With the settings that `unmix train` would derive, on draws from the activations h."""
    settings = Settings.derive(
        n=h.shape[1], width=width, l0=l0, tokens=tokens, seed=seed, rate_factor=recipe.rate_factor
    )
    sample, chance = h[: max(2**14, 2 * width)], torch.Generator().manual_seed(seed)
    frame = Frame.of(None, sample, keep_outliers=True)
    trainer = Trainer(recipe(settings, x := frame(sample), x), frame, frame)
    with progress(f"Training {name}", settings.steps) as advance:
        for _ in range(settings.steps):
            rows = torch.randint(len(h), [settings.batch], generator=chance).to(h.device)
            trainer.step(x := frame(h.index_select(0, rows)), x)
            advance(1)
    return trainer.dictionary(sample)


@dataclass(frozen=True)
class Recovered:
    """Each true feature is matched to its own latent, by the assignment with the largest cosines.

    `cosine`, and the `precision` and `recall` of that latent's firing, are means over the true
    features, with 0 for one that has no latent.
    """

    name: str
    width: int
    cosine: Estimate
    precision: Estimate
    recall: Estimate
    fvu: Estimate
    l0: float
    seconds: float

    @classmethod
    @torch.no_grad()
    def of(
        cls, name: str, dictionary: Dictionary, directions: Tensor, values: Tensor, seconds: float
    ) -> "Recovered":
        dictionary, h = dictionary.to("cpu"), values @ directions
        cosines = (F.normalize(directions) @ F.normalize(dictionary.decoder).T).numpy()
        features, latents = linear_sum_assignment(cosines, maximize=True)
        codes, partner = dictionary.encode(h), torch.full([dictionary.width], -1)
        partner[latents] = torch.from_numpy(features)
        matched = codes.only(partner[codes.latents] >= 0)
        owners, count = partner[matched.latents], len(directions)
        hits = owners[values[matched.tokens, owners] > 0].bincount(minlength=count)
        cosine = np.zeros(count)
        cosine[features] = cosines[features, latents]
        each = (
            cosine,
            hits / owners.bincount(minlength=count).clamp(min=1),
            hits / (values > 0).sum(0).clamp(min=1),
        )
        cosine_, precision, recall = (Ratio.of(one, 1, range(count)).estimate() for one in each)
        errors, spread = (
            (h - other).square().sum(1) for other in (dictionary.decode(codes), h.mean(0))
        )
        fvu = Ratio.of(errors, spread, np.arange(len(h)) % 256).estimate()
        return cls(
            name,
            dictionary.width,
            cosine_,
            precision,
            recall,
            fvu,
            len(codes.values) / len(h),
            seconds,
        )
