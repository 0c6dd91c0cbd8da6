"""TopK, with the optional AuxK loss (Gao et al. 2024, arXiv 2406.04093)."""

from dataclasses import replace

import torch
from torch import Tensor

from unmix.core import ops
from unmix.core.codes import Codes
from unmix.core.dictionary import Dictionary
from unmix.training.recipe import Outcome, Recipe

AUX_WEIGHT = 1 / 32
AUX_K = 256


class TopK(Recipe):
    """f = ReLU of the k largest entries of (x − b_dec) W_enc + b_enc;  L = ‖x − x′‖² / variance."""

    def forward(self, x: Tensor, dead: Tensor) -> Outcome:
        centred = x - self.decoder_bias
        weights = self.encoder, self.encoder_bias
        selected = ops.top_k(centred, *weights, self.settings.l0, self.precision)
        codes = ops.attach(selected, centred, *weights)
        error = centred - ops.decode(codes, self.decoder)
        loss = error.square().mean()  # the variance is 1 in each dimension, on average
        if self.settings.auxk and dead.any():
            loss = loss + AUX_WEIGHT * self.auxiliary_loss(centred, error.detach(), dead)
        return Outcome(loss, codes, error)

    def auxiliary_loss(self, centred: Tensor, error: Tensor, dead: Tensor) -> Tensor:
        """How well the largest dead latents explain what the live ones missed, without b_dec."""
        among = dead.nonzero()[:, 0]
        k = max(1, min(AUX_K, error.shape[1] // 2, len(among)))
        with torch.no_grad():
            top = ops.top_k(
                centred, self.encoder[among], self.encoder_bias[among], k, self.precision
            )
        pattern = replace(top.pattern, latents=among[top.latents], shape=(len(error), len(dead)))
        codes = ops.attach(Codes(pattern, top.values), centred, self.encoder, self.encoder_bias)
        missed = error - ops.decode(codes, self.decoder)
        return missed.square().mean() / error.var(0, correction=0).mean().clamp(min=1e-12)

    def finish(self, sample: Tensor) -> Dictionary:
        bias = self.encoder_bias - self.encoder @ self.decoder_bias
        return Dictionary(
            self.encoder.data,
            bias.data,
            self.decoder.data,
            self.decoder_bias.data,
            self.settings.l0,
        )
