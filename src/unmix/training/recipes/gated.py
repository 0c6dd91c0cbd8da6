"""Gated (Rajamanoharan et al. 2024, arXiv 2404.16014), with the RI-L1 penalty of 2407.14435."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from unmix.core import ops
from unmix.core.dictionary import Dictionary
from unmix.training.penalty import PenaltyRecipe
from unmix.training.recipe import Outcome, squared_error
from unmix.training.settings import Settings


class Gated(PenaltyRecipe):
    """u = x W_enc;  π = u + b_gate;  f = H(π) · ReLU(eʳ u + b_mag).

    L = ‖y − y′‖² + λ Σ ReLU(π_i) ‖d_i‖ + ‖y − ReLU(π) W_dec − b_dec‖². `encoder_bias` is b_gate.
    """

    name = "gated"
    rate_factor = 1.4
    typical_coefficient = 3.0

    def __init__(self, settings: Settings, x: Tensor, y: Tensor) -> None:
        super().__init__(settings, x, y)
        self.r = nn.Parameter(torch.zeros_like(self.encoder_bias))
        self.magnitude_bias = nn.Parameter(self.encoder_bias.detach().clone())

    def forward(self, x: Tensor, y: Tensor) -> Outcome:
        gate = self.above(x)
        u = gate.values - gate.each(self.encoder_bias)
        f = gate.with_values((gate.each(self.r.exp()) * u + gate.each(self.magnitude_bias)).relu())
        again = self.decode(f)
        penalty = (gate.values * gate.each(ops.norms(self.decoder))).sum() / len(x)
        auxiliary = squared_error(self.decode(gate), y)
        loss = squared_error(again, y) + self.coefficient * penalty + auxiliary
        return Outcome(loss, f.only(f.values > 0), again)

    def finish(self, x: Tensor) -> Dictionary:
        weights = self.encoder, self.encoder_bias, self.r, self.magnitude_bias
        encoder, bias, threshold = ops.ungated(*weights)
        found = self.dictionary(threshold=threshold)
        return replace(found, encoder=encoder, encoder_bias=bias).with_unit_decoder()
