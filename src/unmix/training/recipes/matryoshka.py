"""Matryoshka BatchTopK (Bussmann et al. 2025, arXiv 2503.17547)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.core import ops
from unmix.core.codes import Codes, Pattern
from unmix.training.recipes.batchtopk import BatchTopK


class Matryoshka(BatchTopK):
    """L = the mean over nested widths m of ‖y − f[:m] W_dec[:m] − b_dec‖² / variance."""

    name = "matryoshka"
    rate_factor = 1.0
    nested = (1 / 32, 3 / 32, 7 / 32, 15 / 32)  # shares of the width, besides the whole

    def reconstruct(self, f: Codes, y: Tensor) -> tuple[Tensor, Tensor]:
        # One product decodes every group of latents, as if each had its own copy of the tokens.
        edges = f.latents.new_tensor([round(share * f.shape[1]) for share in self.nested])
        rows, order = (torch.bucketize(f.latents, edges, right=True) * len(y) + f.tokens).sort(
            stable=True
        )
        pattern = Pattern(rows, f.latents.gather(0, order), (len(edges) + 1, *f.shape))
        parts = ops.decode(Codes(pattern, f.values.gather(0, order)), self.decoder)
        again, losses = self.decoder_bias, []
        for part in parts.split(len(y)):
            again = again + part
            losses.append(F.mse_loss(again, y))
        return torch.stack(losses).mean(), again
