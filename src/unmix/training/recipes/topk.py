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
    """f = ReLU of the k largest entries of x W_enc + b_enc;  L = ‖y − y′‖² / variance.

    The paper subtracts the learned b_dec from x first. Here x is already centred on the data's
    mean and b_enc absorbs any difference: the same functions, for one sparse product less.
    """

    name = "topk"

    def forward(self, x: Tensor, y: Tensor) -> Outcome:
        f = self.encode(x)
        loss, again = self.reconstruct(f, y)
        if self.settings.auxk and self.dead.any():
            loss = loss + AUX_WEIGHT * self.auxiliary_loss(x, y - again.detach())
        return Outcome(loss, f, again)

    def encode(self, x: Tensor) -> Codes:
        return self.top_k(x, self.settings.l0)

    def reconstruct(self, f: Codes, y: Tensor) -> tuple[Tensor, Tensor]:
        again = self.decode(f)
        return F.mse_loss(again, y), again  # the variance is 1 in each dimension, on average

    def auxiliary_loss(self, x: Tensor, error: Tensor) -> Tensor:
        """How well the largest dead latents explain what the live ones missed, without b_dec."""
        among = self.dead.nonzero()[:, 0]
        k = max(1, min(AUX_K, x.shape[1] // 2, len(among)))
        top = ops.top_k(x, self.selector()[among], self.encoder_bias[among], k)
        pattern = Pattern(top.tokens, among[top.latents], (len(x), len(self.dead)))
        codes = self.attach(Codes(pattern, top.values), x)
        variance = error.var(0, correction=0).mean().clamp(min=1e-12)
        return F.mse_loss(ops.decode(codes, self.decoder), error) / variance

    def finish(self, x: Tensor) -> Dictionary:
        return self.dictionary(k=self.settings.l0)
