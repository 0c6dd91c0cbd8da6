"""TopK, with the optional AuxK loss (Gao et al. 2024, arXiv 2406.04093)."""

import torch.nn.functional as F
from torch import Tensor

from unmix.core import ops
from unmix.core.codes import Codes, Pattern
from unmix.core.dictionary import Dictionary
from unmix.training.recipe import Outcome, Recipe

AUX_WEIGHT = 1 / 32
AUX_K = 256


class TopK(Recipe):
    """f = ReLU of the k largest entries of x W_enc + b_enc;  L = ‖x − x′‖² / variance.

    The paper subtracts the learned b_dec from x first. Here x is already centred on the data's
    mean and b_enc absorbs any difference: the same functions, for one sparse product less.
    """

    def forward(self, x: Tensor, dead: Tensor) -> Outcome:
        selected = ops.top_k(x, self.selector(), self.encoder_bias, self.settings.l0)
        codes = ops.attach(selected, x, self.encoder, self.encoder_bias)
        again = ops.decode(codes, self.decoder).add_(self.decoder_bias)
        loss = F.mse_loss(again, x)  # the variance is 1 in each dimension, on average
        if self.settings.auxk and dead.any():
            loss = loss + AUX_WEIGHT * self.auxiliary_loss(x, x - again.detach(), dead)
        return Outcome(loss, codes, again)

    def auxiliary_loss(self, x: Tensor, error: Tensor, dead: Tensor) -> Tensor:
        """How well the largest dead latents explain what the live ones missed, without b_dec."""
        among = dead.nonzero()[:, 0]
        k = max(1, min(AUX_K, x.shape[1] // 2, len(among)))
        top = ops.top_k(x, self.selector()[among], self.encoder_bias[among], k)
        pattern = Pattern(top.tokens, among[top.latents], (len(x), len(dead)))
        codes = ops.attach(Codes(pattern, top.values), x, self.encoder, self.encoder_bias)
        variance = error.var(0, correction=0).mean().clamp(min=1e-12)
        return F.mse_loss(ops.decode(codes, self.decoder), error) / variance

    def finish(self, sample: Tensor) -> Dictionary:
        return Dictionary(**self.state_dict(), k=self.settings.l0)
