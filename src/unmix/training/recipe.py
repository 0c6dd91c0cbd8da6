"""What a recipe is: which entries to select, and a loss on them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unmix.core import ops
from unmix.core.codes import Codes
from unmix.core.dictionary import Dictionary
from unmix.core.hardware import fast_dtype
from unmix.training.settings import Settings


class Outcome(NamedTuple):
    """`codes` holds the entries that fired; `reconstruction` is [tokens, n]."""

    loss: Tensor
    codes: Codes
    reconstruction: Tensor


class Recipe(nn.Module):
    """Predicts y from x, both [tokens, n] with mean 0 and E‖·‖² = n. The engine undoes that after.

    Except in a transcoder, y is x. Parameters and buffers are saved in checkpoints.
    """

    unit_decoder = True  # whether the engine holds decoder rows at length 1
    rate_factor = 1.0  # times the derived learning rate
    dead: Tensor  # marks the latents that have long been silent; the engine keeps it current

    def __init__(self, settings: Settings, x: Tensor, y: Tensor) -> None:
        """x and y are a sample of the training data."""
        super().__init__()
        self.settings, self.precision = settings, fast_dtype(x.device)
        reading = _starting_directions(x, settings)
        self.encoder = nn.Parameter(reading / 2)  # overlapping latents overshoot at 1
        self.decoder = nn.Parameter(reading if y is x else _starting_directions(y, settings))
        self.encoder_bias = nn.Parameter(x.new_zeros(settings.width))
        self.decoder_bias = nn.Parameter(y.new_zeros(y.shape[1]))
        self.dead = x.new_zeros(settings.width, dtype=torch.bool)
        self._rounded: Tensor | None = None

    def forward(self, x: Tensor, y: Tensor) -> Outcome:
        raise NotImplementedError

    def after_step(self, step: int, l0: float) -> None:
        """Called without gradients after each update, with the batch's L0."""

    def finish(self, x: Tensor) -> Dictionary:
        """The trained dictionary, for normalised inputs such as the sample x."""
        raise NotImplementedError

    @torch.no_grad()
    def selector(self) -> Tensor:
        """The encoder in the precision that entries are selected in, kept in reused memory."""
        if self._rounded is None or self.precision == self.encoder.dtype:
            self._rounded = self.encoder.detach().to(self.precision)
            return self._rounded
        return self._rounded.copy_(self.encoder)

    def above(self, x: Tensor, threshold: Tensor | float = 0.0) -> Codes:
        """The entries of z = x W_enc + b_enc that exceed the threshold, with gradients."""
        return self.attach(ops.above(x, self.selector(), self.encoder_bias, threshold), x)

    def top_k(self, x: Tensor, k: int) -> Codes:
        """The positive entries among each token's k largest z, with gradients."""
        return self.attach(ops.top_k(x, self.selector(), self.encoder_bias, k), x)

    def attach(self, selected: Codes, x: Tensor) -> Codes:
        return ops.attach(selected, x, self.encoder, self.encoder_bias)

    def decode(self, codes: Codes, nonzero: Codes | None = None) -> Tensor:
        return ops.decode(codes, self.decoder, nonzero).add_(self.decoder_bias)

    def dictionary(self, *, k: int | None = None, threshold: Tensor | None = None) -> Dictionary:
        """The four weights as they are, with one of the two rules."""
        weights = self.encoder, self.encoder_bias, self.decoder, self.decoder_bias
        return Dictionary(*weights, k=k, threshold=threshold)


def squared_error(guess: Tensor, y: Tensor) -> Tensor:
    """‖y − guess‖², summed over dimensions and averaged over tokens."""
    return F.mse_loss(guess, y, reduction="sum") / len(y)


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
