"""ReLU with an L1 penalty (Anthropic, Circuits Updates, April 2024)."""

import torch
from torch import Tensor

from unmix.core import ops
from unmix.core.dictionary import Dictionary
from unmix.training.penalty import PenaltyRecipe
from unmix.training.recipe import Outcome, squared_error


class L1(PenaltyRecipe):
    """f = ReLU(z);  L = ‖y − y′‖² + λ Σ f_i ‖d_i‖, with decoder norms free."""

    name = "l1"
    rate_factor = 1.4
    typical_coefficient = 3.0

    def forward(self, x: Tensor, y: Tensor) -> Outcome:
        f = self.above(x)
        again = self.decode(f)
        penalty = self.penalty(f.values * f.each(ops.norms(self.decoder))).sum() / len(x)
        return Outcome(squared_error(again, y) + self.coefficient * penalty, f, again)

    def penalty(self, size: Tensor) -> Tensor:
        return size

    def finish(self, x: Tensor) -> Dictionary:
        return self.dictionary(threshold=torch.zeros_like(self.encoder_bias)).with_unit_decoder()
