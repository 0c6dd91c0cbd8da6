"""What a recipe is: which entries to select, and a loss on them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unmix.core.codes import Codes
from unmix.core.dictionary import Dictionary
from unmix.core.hardware import fast_dtype
from unmix.training.settings import Settings


class Outcome(NamedTuple):
    loss: Tensor
    codes: Codes
    reconstruction: Tensor


class Recipe(nn.Module):
    """Works on normalised activations x: mean 0 and E‖x‖² = n. The engine folds that in after."""

    unit_decoder = True

    def __init__(self, settings: Settings, sample: Tensor) -> None:
        super().__init__()
        self.settings, self.precision = settings, fast_dtype(sample.device)
        directions = _starting_directions(sample, settings)
        self.encoder = nn.Parameter(directions / 2)  # k overlapping latents overshoot at 1
        self.decoder = nn.Parameter(directions)
        self.encoder_bias = nn.Parameter(sample.new_zeros(settings.width))
        self.decoder_bias = nn.Parameter(sample.new_zeros(sample.shape[1]))
        self._rounded: Tensor | None = None

    @torch.no_grad()
    def selector(self) -> Tensor:
        """The encoder in the precision that entries are selected in, kept in reused memory."""
        if self._rounded is None or self.precision == self.encoder.dtype:
            self._rounded = self.encoder.detach().to(self.precision)
            return self._rounded
        return self._rounded.copy_(self.encoder)

    def forward(self, x: Tensor, dead: Tensor) -> Outcome:
        """One batch [tokens, n]. `dead` marks the latents that have long been silent."""
        raise NotImplementedError

    def finish(self, sample: Tensor) -> Dictionary:
        """The trained dictionary, for normalised inputs. `sample` is some of the training data."""
        raise NotImplementedError


def _starting_directions(sample: Tensor, settings: Settings) -> Tensor:
    """Whitened data points: each latent starts on something that occurs, yet few overlap."""
    random = torch.Generator().manual_seed(settings.seed)
    rows = torch.randperm(len(sample), generator=random)[torch.arange(settings.width) % len(sample)]
    variances, axes = torch.linalg.eigh((sample.T @ sample / len(sample)).cpu())
    whiten = axes * (variances.clamp(min=0) + 0.01).rsqrt() @ axes.T
    points = F.normalize(sample[rows].cpu() @ whiten, dim=1)
    # Tokens repeat, and identical latents would stay identical.
    noise = F.normalize(torch.randn(points.shape, generator=random), dim=1)
    return F.normalize(points + 0.1 * noise, dim=1).to(sample.device)
